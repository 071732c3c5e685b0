"""Sizes that bound a reader's memory. docs/input.md states them."""

MIB = 1 << 20

BLOCK_BYTES = 256 << 10
PARSED_BYTES = 32 << 10  # parsed at a time, so that the objects stay in the processor's cache
SCAN_BYTES = 16 << 10  # read at a time in search of a split's edge
HEAD_BYTES = 4096  # enough to recognise an archive or a wide encoding

LINE_BYTES = 64 * MIB
WHOLE_BYTES = 256 * MIB
ROW_BYTES = 16 * MIB  # the csv module holds four bytes per character
JSON_DEPTH = 200  # parsing and encoding recurse, and Python stops at 1,000 frames
XZ_MEMORY_BYTES = 256 * MIB  # xz -9 needs 65 MiB
ZSTD_WINDOW_BYTES = 128 * MIB  # zstd's own default, which --long=27 reaches
