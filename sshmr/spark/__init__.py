"""Runs a job on Apache Spark, which schedules and shuffles. The tasks are the worker's own.

`run` is the job's life on the driver, `session` its SparkContext, `sources` its input and
`stages` its RDDs. `executor` and `sidecar` run on the executors, which have no sshmr installed:
they use the standard library and the worker, and nothing else.
"""

from sshmr.spark.run import run_on_spark

__all__ = ["run_on_spark"]
