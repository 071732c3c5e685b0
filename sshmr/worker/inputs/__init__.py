"""Finds a host's input files and reads their records.

Planning freezes each file (`listing`). Reading is a chain of generators over blocks of bytes:
the bytes a split owns (`planned`), unpacked (`archives`), as whole UTF-8 lines (`text`), parsed
(`tables`, `json_lines`). `reader` joins the chain and says where an error lies.
"""

from sshmr.worker.inputs.listing import list_files
from sshmr.worker.inputs.model import InputFile, InputFormat, Listing, Split, Unreadable
from sshmr.worker.inputs.planned import changed_files, check_unchanged, export
from sshmr.worker.inputs.reader import SplitReader

__all__ = [
    "InputFile",
    "InputFormat",
    "Listing",
    "Split",
    "SplitReader",
    "Unreadable",
    "changed_files",
    "check_unchanged",
    "export",
    "list_files",
]
