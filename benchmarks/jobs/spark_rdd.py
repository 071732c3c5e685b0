import os
import sys
from operator import add

from pyspark import RDD, SparkConf, SparkContext


def words(lines: RDD) -> RDD:
    return totals(lines.flatMap(str.split).map(lambda word: (word, 1)))


def logs(lines: RDD) -> RDD:
    return totals(lines.map(str.split).map(lambda fields: (fields[6], int(fields[9]))))


def sort(lines: RDD) -> RDD:
    return lines.map(lambda line: (line[:10], line[10:])).sortByKey().map("".join)


def totals(pairs: RDD) -> RDD:
    return pairs.reduceByKey(add).map(lambda pair: f"{pair[0]}\t{pair[1]}")


if __name__ == "__main__":
    job = {"words": words, "logs": logs, "sort": sort}[sys.argv[1]]
    settings = SparkConf().setMaster(f"local[{os.environ['CORES']}]")
    settings.setAll([("spark.driver.memory", "4g"), ("spark.ui.enabled", "false")])
    with SparkContext(conf=settings) as spark:
        job(spark.textFile(os.environ["INPUT"])).saveAsTextFile(os.environ["OUTPUT"])
