# Keys are compared as strings, since awk reads "nan" and "inf" as numbers.
# Sums are printed with %.0f, since mawk's %d stops at 2^31.
($1 "") != key { if (NR > 1) printf "%s\t%.0f\n", key, sum; key = $1 ""; sum = 0 }
{ sum += $2 }
END { if (NR) printf "%s\t%.0f\n", key, sum }
