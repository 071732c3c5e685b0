"""Finds a host's input files and reads their records.

Planning records each file's size and identity (`listing`). Reading is a chain of generators over
blocks of bytes: the bytes that a split owns (`planned`), unpacked (`archives`), and turned into
records by one of the `formats`. `reader` joins the chain, keeps the counts, and locates errors.
"""

from sshmr.worker.inputs.listing import list_files
from sshmr.worker.inputs.model import InputFile, InputFormat, Listing, Split
from sshmr.worker.inputs.planned import changed_files, check_unchanged
from sshmr.worker.inputs.reader import FORMATS, SplitReader, export, format_for

__all__ = [
    "FORMATS",
    "InputFile",
    "InputFormat",
    "Listing",
    "Split",
    "SplitReader",
    "changed_files",
    "check_unchanged",
    "export",
    "format_for",
    "list_files",
]
