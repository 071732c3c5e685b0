import os
import sys

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf


def words(lines: DataFrame) -> DataFrame:
    each = lines.select(sf.explode(sf.split("value", " ")).alias("word"))
    return each.groupBy("word").count().select(sf.concat_ws("\t", "word", "count"))


def logs(lines: DataFrame) -> DataFrame:
    split = lines.select(sf.split("value", " ").alias("fields"))
    totals = split.groupBy(split.fields[6].alias("url")).agg(
        sf.sum(split.fields[9].cast("long")).alias("bytes")
    )
    return totals.select(sf.concat_ws("\t", "url", "bytes"))


def sort(lines: DataFrame) -> DataFrame:
    return lines.orderBy("value")


if __name__ == "__main__":
    job = {"words": words, "logs": logs, "sort": sort}[sys.argv[1]]
    cores = int(os.environ["CORES"])
    settings = {
        "spark.driver.memory": "4g",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 3 * cores,  # the default of 200 is meant for a cluster
    }
    with SparkSession.builder.master(f"local[{cores}]").config(map=settings).getOrCreate() as spark:
        job(spark.read.text(os.environ["INPUT"])).write.text(os.environ["OUTPUT"])
