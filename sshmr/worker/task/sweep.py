"""The program of `sshmr.map`: a task calls the function on a batch of items.

Each outcome goes to the coordinator as one line, in the order of the items. The line is RESULT or
FAILURE, followed by an encoded value. A batch that takes long gives up the items that it has not
begun, so that other slots can have them.
"""

from __future__ import annotations

import io
import os
import shutil
import sys
import threading
import time
from collections import deque
from contextlib import closing, suppress
from itertools import repeat
from typing import Any, Callable, TypedDict

from sshmr.worker import jobapi, unpickling
from sshmr.worker.codec.values import encode_value
from sshmr.worker.errors import BadInput, Failure, Refusal
from sshmr.worker.runtime.context import Context
from sshmr.worker.spec import TaskSplit
from sshmr.worker.task.output_files import OUTPUT_FOLDER
from sshmr.worker.task.program import Destination, Program
from sshmr.worker.task.report import Report
from sshmr.worker.tracebacks import loading, user_failure
from sshmr.worker.unpickling import LoadedFiles, calls
from sshmr.worker.unpickling.namespaces import thaw
from sshmr.worker.unpickling.project import importer

RESULT, FAILURE = b"=", b"!"
QUICK_ITEM_SECONDS = 0.002  # the results of quicker items wait, to share a message
WAIT_SECONDS = 0.02
LEAST_FREE_BYTES = 16 << 20
MESSAGE_BYTES = 1 << 18


class BatchSpec(TypedDict):
    """A task's settings."""

    items: bytes | str  # pickled, with any labels for their random numbers, or such a file's path
    tells_files: bool  # of the code that it has loaded
    kept: dict[str, str]  # the paths of the large parts that the items lack, by digest
    careful: bool  # no result waits
    patience: float  # the seconds after which it gives items back


class BatchNews(TypedDict, total=False):
    """A message other than results."""

    kept: int  # the task will finish no more than this many of its items, which took `seconds`
    seconds: float
    output: bytes  # lines that the task printed. The server sends them
    files: dict[str, bool]  # later results may depend on these. False marks one that has changed


_printed: deque[str] = deque(maxlen=200)  # by the current item, for the report of its failure


class _Recorder(io.TextIOWrapper):
    def __init__(self, descriptor: int) -> None:
        file = io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False))
        super().__init__(file, "utf-8", "backslashreplace", line_buffering=True)

    def write(self, text: str) -> int:
        count = super().write(text)
        _printed.append(text[-4000:])
        return count


class SweepProgram(Program):
    def __init__(self, context: Context, settings: Any) -> None:
        super().__init__(context, settings)
        if not (loaded := _jobs()):
            workspace = context.workspace
            sys.stdout, sys.stderr = _Recorder(1), _Recorder(2)
            files = LoadedFiles(workspace.root, os.path.join(workspace.work_dir, "sshmr-cache-"))
            with loading("loading of the function"):
                loaded.append((unpickling.load_job(context.job), files, sys.path[:]))
        self._function, self._files, sys.path[:] = loaded[0]
        self._are_frozen = False
        self._all_files: dict[str, bool] = {}

    def map(self, splits: list[TaskSplit], output: Destination) -> Report:
        batch: BatchSpec = self.settings
        calls.kept_paths = batch["kept"]
        waiting = deque(self._load_items(batch["items"]))
        files = self._files if batch["tells_files"] else None
        quick = 0 if batch["careful"] else QUICK_ITEM_SECONDS
        with closing(_Sender(self.context, waiting, batch["patience"], files)) as sender:
            while waiting:
                try:
                    label, item = waiting.popleft()
                except IndexError:  # the sender has just given it back
                    break
                began = time.monotonic()
                sender.lines.append(line := self._outcome(label, item))
                if time.monotonic() - began >= quick or len(line) > MESSAGE_BYTES:
                    sender.flush()
        return {"produced": (0, 0, "0" * 64)}

    def run_alone(self, content: bytes) -> tuple[bytes, str, dict[str, bool]]:
        """Returns one item's line, what it printed, and the files that have been read so far."""
        line = self._outcome(*self._load_items(content)[0])
        self._all_files.update(self._files.take_new())
        return line, "".join(list(_printed))[-4000:], self._all_files

    def _load_items(self, items: bytes | str) -> list[tuple[bytes | None, Any]]:
        if isinstance(items, str):
            with open(path := self.context.workspace.path(items), "rb") as upload:
                items = upload.read()
            os.unlink(path)
        try:
            with loading("loading of the item"):
                labels, values, self._are_frozen = unpickling.load_data(io.BytesIO(items))
        except Refusal:
            raise
        except Failure as failure:
            raise BadInput(failure.message, **failure.details) from None
        return list(zip(labels or repeat(None), values))

    def _outcome(self, label: bytes | None, item: Any) -> bytes:
        _printed.clear()
        try:
            if self._are_frozen:
                with loading("loading of the item"):
                    item = thaw(*item)
            if label:
                unpickling.reseed(label.decode())
            result = self._function(item)
            unpickling.check_task()
            return b"%b%b\n" % (RESULT, calls.encode_result(result))
        except BaseException as error:
            failure = user_failure(error, {}, "function")
            if not isinstance(failure, Failure):  # some disk is full
                if shutil.disk_usage(self.context.scratch).free < LEAST_FREE_BYTES:
                    raise  # the work folder's, which is the scheduler's business
                failure = Failure("")
            details = {label: text for label, text in failure.details.items() if label != "hint"}
            message = failure.message if failure is error else _summary(error)
            details["output"], encoded = "".join(list(_printed)).rstrip()[-4000:], b""
            with suppress(Refusal):
                encoded = b"" if failure is error else calls.encode_result(error)
            return failure_line(Failure(message, **details), encoded)


def failure_line(failure: Failure, encoded_error: bytes = b"") -> bytes:
    return FAILURE + encode_value((failure.message, failure.details, encoded_error)) + b"\n"


@jobapi.once
def _jobs() -> list[tuple[Callable[[Any], Any], LoadedFiles, list[str]]]:
    """Keeps the function, its files and its search path, and so this process, for later batches."""
    return []


def _summary(error: BaseException) -> str:
    text = ""
    with suppress(Exception):
        text = str(error).partition("\n")[0][:200]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class _Sender:
    """Its thread sends the results that wait, and gives items back, even while an item runs."""

    def __init__(
        self, context: Context, waiting: deque[Any], patience: float, files: LoadedFiles | None
    ) -> None:
        self._files = files
        self.lines: deque[bytes] = deque()
        self._context, self._waiting, self._kept = context, waiting, len(waiting)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._output_folder = os.path.join(os.path.dirname(context.scratch), OUTPUT_FOLDER)
        shipped = [entry.path for entry in os.scandir(context.workspace.path("files"))]
        self._needed = [context.scratch, importer.root or "/", *shipped]
        self._began = time.monotonic()
        self._thread = threading.Thread(target=self._watch, args=(patience,), daemon=True)
        self._thread.start()

    def flush(self) -> None:
        with self._lock:
            count = len(self.lines)
            if self._fault():
                return  # `close` raises it, and no result may pass for complete before that
            data = b"".join([self.lines.popleft() for _ in range(count)])
            if self._files and (files := self._files.take_new()):
                self._context.send(BatchNews(files=files))
            for start in range(0, len(data), MESSAGE_BYTES):
                self._context.send(data[start : start + MESSAGE_BYTES])

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.flush()
        if fault := self._fault():
            raise fault
        self._send_pace()

    def _fault(self) -> Failure | None:
        if not all(map(os.path.exists, self._needed)):
            return Failure("the job's files were removed from the work folder")
        if os.path.exists(self._output_folder) and os.listdir(self._output_folder):
            advice = "return their bytes, or use run with output="
            return Refusal("map has no output folder for files in SSHMR_OUTPUT_DIR", next=advice)
        return None

    def _watch(self, patience: float) -> None:
        while not self._closing.wait(WAIT_SECONDS):
            self.flush()
            if time.monotonic() - self._began > patience:
                with suppress(IndexError):
                    while self._kept > 1:  # or a batch that started late would achieve nothing
                        self._waiting.pop()
                        self._kept -= 1
                self.flush()
                return self._send_pace()

    def _send_pace(self) -> None:
        with self._lock:
            self._context.send(BatchNews(kept=self._kept, seconds=time.monotonic() - self._began))
