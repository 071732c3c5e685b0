"""Spark's start-up is left out of the time."""

import sys

import peers
from pyspark.sql import SparkSession

QUERIES = {
    "words": """
        SELECT concat_ws('\t', word, count(*))
        FROM (SELECT explode(split(value, ' ')) AS word FROM input) GROUP BY word""",
    "logs": """
        SELECT concat_ws('\t', fields[6], sum(CAST(fields[9] AS long)))
        FROM (SELECT split(value, ' ') AS fields FROM input) GROUP BY fields[6]""",
    "sales-csv": """
        SELECT concat_ws('\t', city, count(*), sum(CAST(amount AS double)))
        FROM input GROUP BY city""",
    "sort": "SELECT value FROM input ORDER BY value",
}

if __name__ == "__main__":
    settings = {
        "spark.driver.memory": "4g",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 3 * peers.CORES,  # the default of 200 is for a cluster
    }
    builder = SparkSession.builder.master(f"local[{peers.CORES}]").config(map=settings)
    with builder.getOrCreate() as spark:
        spark.range(10).groupBy("id").count().collect()
        with peers.timed():
            reader = spark.read.option("header", True)
            table = reader.csv(peers.INPUT) if "csv" in sys.argv[1] else reader.text(peers.INPUT)
            table.createTempView("input")
            spark.sql(QUERIES[sys.argv[1]]).write.text(peers.OUTPUT)
