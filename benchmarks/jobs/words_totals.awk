{ for (i = 1; i <= NF; i++) sum[$i]++ }
END { for (key in sum) printf "%s\t%.0f\n", key, sum[key] }
