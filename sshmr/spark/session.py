"""The SparkContext: the caller's if there is one, or else a quiet one that ends with the job."""

from __future__ import annotations

import hashlib
import os
import py_compile
import re
import signal
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sshmr.coordinator.explain import tail
from sshmr.errors import UsageError
from sshmr.transport.bootstrap import worker_sources

if TYPE_CHECKING:
    from pyspark import SparkContext

EXECUTOR_MODULES = ("executor", "helper")
EXIT_SECONDS = 30
_EXCEPTION = re.compile(r"(?:[\w$]+\.)*\w*(?:Exception|Error)(?:: |$)")


def require_pyspark() -> None:
    if find_spec("pyspark") is None:
        raise UsageError(
            "--spark needs PySpark, from the extra sshmr[spark]",
            next="in sshmr's source folder: pip install '.[spark]'",
        )


def is_on_this_machine(master: str) -> bool:
    return master.startswith("local")


def cause_of(error: Exception) -> str:
    """What Spark's error says, without its Java and Python stacks."""
    lines = [line for line in str(error).splitlines() if line and not line[0].isspace()]
    reasons = [line for line in lines if _EXCEPTION.search(line)] or lines or [repr(error)]
    python = [line for line in reasons if re.match(r"\w+(Error|Exception): ", line)]
    return _EXCEPTION.sub("", (python or reasons)[0]).strip(": ")[:1000]


@contextmanager
def spark_context(master: str, name: str, log: Path) -> Iterator[SparkContext]:
    from pyspark import SparkContext

    with ExitStack() as stack:
        context = SparkContext._active_spark_context or _start(stack, master, name, log)
        if context.master != master:
            raise UsageError(
                f"this process already has a SparkContext, on {context.master}",
                next=f"pass spark={context.master!r}, or stop that context first",
            )
        _ship_code(context)
        yield context


def _start(stack: ExitStack, master: str, name: str, log: Path) -> SparkContext:
    from py4j.protocol import Py4JError
    from pyspark import SparkConf, SparkContext
    from pyspark.errors import PySparkRuntimeError
    from pyspark.java_gateway import launch_gateway

    conf = SparkConf().setMaster(master).setAppName(name)
    conf.set("spark.ui.enabled", "false").set("spark.ui.showConsoleProgress", "false")
    if is_on_this_machine(master):
        conf.set("spark.driver.host", "127.0.0.1")  # Spark's ports ask for no password
    interrupt = signal.getsignal(signal.SIGINT)
    try:
        gateway = SparkContext._gateway
        if gateway is None:
            with open(log, "ab") as output:
                gateway = launch_gateway(conf, {"stdout": output, "stderr": output})
            stack.callback(_end_java, gateway)
        context = SparkContext(conf=conf, gateway=gateway)
    except (PySparkRuntimeError, Py4JError, OSError) as error:
        said = log.read_text(errors="replace") if log.exists() else ""
        said = "\n".join(line for line in said.splitlines() if not line.startswith("\t"))
        raise UsageError(
            f"Spark did not start on {master}",
            cause=cause_of(error) if isinstance(error, Py4JError) else tail(said) or str(error),
            next="check the master, such as 'local[*]' or spark://HOST:7077, "
            "and that Java 17 or newer is on the PATH or in JAVA_HOME",
        ) from None
    stack.callback(context.stop)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, interrupt)  # PySpark's handler would outlive its context
    if is_on_this_machine(master) and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable
    return context


def _end_java(gateway: Any) -> None:
    """PySpark would keep the JVM until Python exits."""
    from pyspark import SparkContext

    if gateway.proc is None:  # under spark-submit, the JVM is the parent
        return
    SparkContext._gateway = SparkContext._jvm = None
    gateway.close()
    gateway.proc.stdin.close()  # it exits, and removes its temporary folders
    with suppress(subprocess.TimeoutExpired):
        gateway.proc.wait(EXIT_SECONDS)
    gateway.proc.kill()
    gateway.proc.wait()


def _ship_code(context: SparkContext) -> None:
    """Once for each context, as a zip. With bytecode, since every task starts a worker."""
    sources = {**worker_sources(), "sshmr/spark/__init__.py": ""}
    for module in EXECUTOR_MODULES:
        path = Path(__file__).with_name(f"{module}.py")
        sources[f"sshmr/spark/{module}.py"] = path.read_text("utf-8")
    name = f"sshmr-{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}.zip"
    # Executors that join later fetch it too, so it lives as long as the context's own files.
    archive = Path(context._temp_dir, name)
    if any(shipped.endswith(name) for shipped in context.listFiles):
        return
    with zipfile.ZipFile(archive, "w") as zipped, tempfile.TemporaryDirectory() as folder:
        source, compiled = Path(folder, "source"), Path(folder, "compiled")
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        for origin, text in sources.items():
            source.write_text(text, "utf-8")
            py_compile.compile(str(source), str(compiled), origin, invalidation_mode=unchecked)
            zipped.write(source, origin)
            zipped.write(compiled, origin + "c")
    context.addPyFile(str(archive))
