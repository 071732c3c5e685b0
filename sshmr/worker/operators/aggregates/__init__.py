"""`--aggregate`: built-in combiners and reducers, each a subclass of `base.Aggregate`."""

# By module and class, so that the command line can list them without importing any.
AGGREGATES = {
    "count": "count.Count",
    "sum": "totals.Sum",
    "min": "extremes.Min",
    "max": "extremes.Max",
    "mean": "totals.Mean",
    "distinct": "distinct.Distinct",
}
