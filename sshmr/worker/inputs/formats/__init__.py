"""The input formats. A new one is a subclass of `base.Format`, and a line in FORMATS."""

from __future__ import annotations

import importlib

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
    module, name = FORMATS[options["name"]]
    kind: type[Format] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return kind(options)
