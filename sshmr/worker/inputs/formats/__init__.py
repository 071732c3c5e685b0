"""The input formats. A new one is a subclass of `base.Format`, and a line in FORMATS."""

from __future__ import annotations

import functools
import importlib
from typing import cast

from sshmr.worker.inputs.formats.base import Format
from sshmr.worker.inputs.model import InputFormat

# Each format's module and class. A job imports only the one that it reads.
FORMATS = {
    "lines": ("lines", "Lines"),
    "raw": ("lines", "Raw"),
    "csv": ("tables", "Csv"),
    "jsonl": ("json_lines", "JsonLines"),
    "whole": ("files", "Whole"),
    "bytes": ("files", "Bytes"),
    "path": ("files", "Path"),
}


def format_for(options: InputFormat) -> Format:
    """Raises Refusal if the options do not suit the format."""
    return _format_for(tuple(options.items()))


@functools.lru_cache(maxsize=32)  # a task may read thousands of small files
def _format_for(items: tuple[tuple[str, object], ...]) -> Format:
    options = cast(InputFormat, dict(items))
    module, name = FORMATS[options["name"]]
    kind: type[Format] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return kind(options)
