import sys
from pathlib import Path

import peers
from pyspark import SparkConf, SparkContext

if __name__ == "__main__":
    settings = SparkConf().setMaster(f"local[{peers.CORES}]")
    settings.setAll([("spark.driver.memory", "4g"), ("spark.ui.enabled", "false")])
    with SparkContext(conf=settings) as spark:
        spark.addPyFile(str(Path(peers.__file__)))
        lines = spark.textFile(peers.INPUT)
        if (workload := sys.argv[1]) == "sort":
            result = lines.map(lambda line: (line[:10], line[10:])).sortByKey().map("".join)
        else:
            pairs = lines.mapPartitions(peers.mapping(workload))
            result = pairs.reduceByKey(peers.merging(workload)).map(peers.line)
        result.saveAsTextFile(peers.OUTPUT)
