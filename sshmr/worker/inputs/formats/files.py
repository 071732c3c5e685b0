"""The formats `whole`, `bytes` and `path`, in which each file is one record."""

from __future__ import annotations

import os
import tempfile
from typing import Any, Iterator

from sshmr.worker.inputs import limits, text
from sshmr.worker.inputs.model import Malformed
from sshmr.worker.inputs.planned import opened
from sshmr.worker.inputs.reader import Format, SplitReader


class Bytes(Format):
    unpacks = False
    whole_file = True

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        reader.advance([1])
        return chunks

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        self._check_size(reader.split["end"])
        yield [b"".join(self.blocks(reader, chunks))]

    def _check_size(self, size: int) -> None:
        if size > limits.WHOLE_BYTES:
            raise Malformed(
                f"the file holds more than {limits.WHOLE_BYTES // limits.MIB} MiB, "
                f"the limit of --format {self.options['name']}",
                "read it with --format lines or raw, or have the mapper open it with --format path",
            )


class Whole(Bytes):
    takes = ("encoding",)
    unpacks = True

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        size = 0
        for chunk in super().blocks(reader, chunks):
            size += len(chunk)
            self._check_size(size)
            yield chunk

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        yield [self._decode(b"".join(self.blocks(reader, chunks)))]

    def _decode(self, content: bytes) -> str:
        is_utf8 = self.codec == "utf-8"
        is_checked = self.encoding is None or not is_utf8  # naming UTF-8 lets any file through
        head = content[: limits.HEAD_BYTES]
        if is_checked and (problem := text.encoding_objection(head, self.encoding)):
            raise problem
        try:
            return content.decode(self.codec, "surrogateescape" if is_utf8 else "strict")
        except UnicodeError as error:
            raise text.undecodable(self.codec, error) from None


class Path(Bytes):
    by_argument = True

    def blocks(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return (os.fsencode(path) for (path,) in self.batches(reader, chunks))

    def batches(self, reader: SplitReader, chunks: Iterator[bytes]) -> Iterator[list[Any]]:
        reader.advance([1])
        planned = reader.split["file"]["path"]
        if reader.copy:
            # Programs go by a file's extension, and name their output after it.
            with tempfile.TemporaryDirectory(dir=os.path.dirname(reader.copy)) as folder:
                os.link(reader.copy, path := os.path.join(folder, os.path.basename(planned)))
                yield [path]
            return
        with opened(reader.split["file"]) as file:  # checked again once the mapper is done with it
            is_still_there = os.path.exists(planned) and os.path.samefile(planned, file.path)
            yield [planned if is_still_there else file.path]
