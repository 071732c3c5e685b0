{ sum[$7] += $10 }
END { for (key in sum) printf "%s\t%.0f\n", key, sum[key] }
