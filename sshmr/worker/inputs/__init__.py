"""Finds a host's input files and reads their records.

Planning records each file's size and identity (`listing`). Reading is a chain of generators over
blocks of bytes: the bytes that a split owns (`planned`), unpacked (`archives`), and turned into
records by one of the `formats`. `reader` joins the chain, keeps the counts, and locates errors.
"""

from sshmr.worker.inputs.listing import list_files as list_files
from sshmr.worker.inputs.model import InputFile as InputFile
from sshmr.worker.inputs.model import InputFormat as InputFormat
from sshmr.worker.inputs.model import Listing as Listing
from sshmr.worker.inputs.model import Split as Split
from sshmr.worker.inputs.planned import check_unchanged as check_unchanged
from sshmr.worker.inputs.reader import FORMATS as FORMATS
from sshmr.worker.inputs.reader import SplitReader as SplitReader
from sshmr.worker.inputs.reader import export as export
from sshmr.worker.inputs.reader import format_for as format_for
