"""The SparkContext: the caller's if there is one, or else a quiet one that ends with the job."""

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
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError, Py4JNetworkError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.java_gateway import launch_gateway

from sshmr.coordinator.explain import tail
from sshmr.errors import JobFailed, UsageError
from sshmr.transport.bootstrap import worker_sources

ARCHIVE = "sshmr-worker.zip"
EXIT_SECONDS = 30
_EXCEPTION = re.compile(
    r'(?:Exception in thread "\w+" )?(?:[\w$]+\.)*\w*(?:Exception|Error)(?:: |$)'
)


# A process has one context for all its threads. One that is started here ends with its last job.
_lock = threading.Lock()
_jobs: set[str] = set()
_started = ExitStack()


def is_on_this_machine(master: str) -> bool:
    return master.startswith("local")


def cause_of(error: Exception) -> str:
    """Returns what Spark's error says. Its text is in the JVM, so call this before that ends."""
    with suppress(Py4JNetworkError, ConnectionError):
        if not isinstance(error, Py4JNetworkError | ConnectionError):
            return _reason(str(error))
    return "its Java process has ended"


def _reason(text: str) -> str:
    """Picks the line that matters from Java and Python stacks: Python's last, or Java's first."""
    lines = [line for line in text.splitlines() if line and not line[0].isspace()]
    python = [line for line in lines if re.match(r"\w+(Error|Exception): ", line)]
    java = [line for line in lines if _EXCEPTION.search(line)]
    line = [*python[-1:], *java, tail(text)][0].rpartition("most recent failure: ")[2]
    return _EXCEPTION.sub("", line).strip(": ")[:1000]


@contextmanager
def spark_context(master: str, name: str, log: Path) -> Iterator[SparkContext]:
    """Gives a context, and turns its errors into sshmr's. `log` gets a new JVM's output."""
    try:
        with _lock:
            _jobs.add(name)
            context = SparkContext._active_spark_context or _start(master, name, log)
            if context.master != master:
                raise UsageError(
                    f"this process already has a SparkContext, on {context.master}",
                    next=f"pass spark={context.master!r}, or stop that context first",
                )
            _ship_code(context)
        yield context
    except (Py4JError, PySparkException, ConnectionError) as error:
        raise JobFailed(
            "Spark could not finish the job",
            cause=cause_of(error),
            next=f"see Spark's own log{f', {log}' if log.exists() else ''}",
        ) from None
    finally:
        with _lock:
            _jobs.discard(name)
            if not _jobs:
                _started.close()


def _start(master: str, name: str, log: Path) -> SparkContext:
    conf = SparkConf().setMaster(master).setAppName(name)
    conf.set("spark.ui.enabled", "false").set("spark.ui.showConsoleProgress", "false")
    if is_on_this_machine(master):
        conf.set("spark.driver.host", "127.0.0.1")  # Spark's ports ask for no password

    def launch() -> Any:
        with open(log, "ab") as output:
            streams = {"stdout": output, "stderr": output}
            gateway = launch_gateway(conf, streams)  # type: ignore[no-untyped-call]
        _started.callback(_end_java, gateway)
        return gateway

    interrupt = signal.getsignal(signal.SIGINT)
    try:
        # In a thread, which Ctrl-C waits for: a JVM that is abandoned as it starts never ends.
        with ThreadPoolExecutor(1) as pool:
            gateway = SparkContext._gateway or pool.submit(launch).result()
        context = SparkContext(conf=conf, gateway=gateway)
    except (PySparkRuntimeError, Py4JError, OSError) as error:
        said = log.read_text(errors="replace") if log.exists() else ""
        raise UsageError(
            f"Spark did not start on {master}",
            cause=cause_of(error) if isinstance(error, Py4JError) else _reason(said or str(error)),
            next="check the master, such as 'local[*]' or spark://HOST:7077, "
            "and that Java 17 or newer is on the PATH or in JAVA_HOME",
        ) from None
    _started.callback(_stop, context)
    server: Any = context._accumulatorServer
    server.handle_error = lambda *_: None  # or it prints a traceback when the JVM dies
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, interrupt)  # PySpark's handler would outlive its context
    if is_on_this_machine(master) and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable
    return context


def _stop(context: SparkContext) -> None:
    try:
        context.stop()
    except ConnectionError:  # the JVM has gone, and the second call tidies up without it
        context.stop()


def _end_java(gateway: Any) -> None:
    """Ends the JVM, which PySpark would keep until Python exits."""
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
    """Sends the worker once for each context, with bytecode, since every task starts one."""
    if any(shipped.endswith(ARCHIVE) for shipped in context.listFiles):
        return
    sources = {**worker_sources(), "sshmr/spark/__init__.py": ""}
    sources["sshmr/spark/executor.py"] = Path(__file__).with_name("executor.py").read_text("utf-8")
    # Executors that join later fetch it too, so it lives as long as the context's own files.
    archive = Path(context._temp_dir, ARCHIVE)
    with zipfile.ZipFile(archive, "w") as zipped, tempfile.TemporaryDirectory() as folder:
        source, compiled = Path(folder, "source"), Path(folder, "compiled")
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        for origin, text in sources.items():
            source.write_text(text, "utf-8")
            py_compile.compile(str(source), str(compiled), origin, invalidation_mode=unchecked)
            zipped.write(source, origin)
            zipped.write(compiled, origin + "c")
    context.addPyFile(str(archive))
