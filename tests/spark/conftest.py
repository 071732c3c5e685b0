import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import sshmr
from tests.support.pythons import bare_python
from tests.support.tiers import require

MASTER = "local-cluster[2,1,640]"
# These JVMs live for a minute, so optimising their code and verifying Spark's only cost time.
JAVA_ENVIRONMENT = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"
    " -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
}


@pytest.fixture(scope="session")
def java_environment():
    require("Spark", find_spec("pyspark") and shutil.which("java"), "install Java and '.[spark]'")
    return JAVA_ENVIRONMENT


class Spark:
    """Two executor processes. `store` is also a Hadoop file system, at viewfs://test/store."""

    def __init__(self, root):
        self.root, self.store = root, root / "store"
        self.store.mkdir()

    def run(self, *job, **options):
        return sshmr.run(*job, spark=MASTER, **options)

    def leftovers(self):
        folders = (Path(p, n) for p, names, _ in os.walk(self.root / "local") for n in names)
        return [folder for folder in folders if folder.name.startswith("sshmr-")]


@pytest.fixture(scope="module")
def spark(tmp_path_factory, java_environment):
    spark = Spark(root := tmp_path_factory.mktemp("spark"))
    (root / "bin").mkdir()
    # local-cluster keeps its executors' folders in SPARK_HOME.
    (root / "home").mkdir()
    for name in ("bin", "jars"):
        (root / "home" / name).symlink_to(Path(find_spec("pyspark").origin).with_name(name))
    # Spark's archive has no bytecode, so each of its Pythons would compile it. This folder has.
    (library := root / "home" / "python" / "lib" / "pyspark.zip").mkdir(parents=True)
    for name in ("pyspark", "py4j"):
        (library / name).symlink_to(Path(find_spec(name).origin).parent)
    (root / "home" / "RELEASE").touch()
    (root / "home" / "conf").mkdir()
    (root / "home" / "conf" / "spark-defaults.conf").write_text(
        "spark.executor.memory 640m\n"
        "spark.locality.wait 0\n"
        "spark.scheduler.minRegisteredResourcesRatio 1\n"
        "spark.cores.max 2\n"
        f"spark.hadoop.fs.viewfs.mounttable.test.link./store {spark.store.as_uri()}\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            **java_environment,
            "SPARK_HOME": root / "home",
            "SPARK_LOCAL_DIRS": root / "local",
            "SPARK_SCALA_VERSION": "2.13",
            "PYSPARK_PYTHON": bare_python(root / "bin"),  # which, as on a cluster, lacks sshmr
        }.items():
            patch.setenv(name, str(value))
        from sshmr.spark.session import spark_context  # which needs PySpark

        with spark_context(MASTER, "tests", root / "spark.log") as spark.context:
            yield spark
