"""Runs a job on Apache Spark, which schedules and shuffles. The tasks are the worker's own.

`run` is the job's life on the driver, `session` its SparkContext and `map_inputs` its input.
`executor` runs on the executors, which have no sshmr installed: it uses the standard library and
the worker, and nothing else.
"""
