# The aggregate that -v kind=NAME names, by the first field.
BEGIN { FS = "\t"; OFMT = "%.17g" }
kind == "sum" || kind == "mean" { value[$1] += $2; if (kind == "mean") count[$1]++; next }
kind == "min" { if (!($1 in value) || $2 < value[$1]) value[$1] = $2; next }
kind == "max" { if (!($1 in value) || $2 > value[$1]) value[$1] = $2; next }
kind == "count" || !seen[$0]++ { value[$1]++ }
END { for (key in value) printf "%s\t%.17g\n", key, kind == "mean" ? value[key] / count[key] : value[key] }
