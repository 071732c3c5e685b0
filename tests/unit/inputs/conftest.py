from __future__ import annotations

from pathlib import Path

import pytest

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import SplitReader, export, list_files


class Planned:
    """One file, planned as a job would plan it."""

    def __init__(self, path: Path, name="lines", encoding=None, **options):
        self.path = path
        self.format = {"name": name, "encoding": encoding, **options}
        (self.file,) = list_files([str(path)], "/", self.format)["files"]

    def split(self, start=0, end=None):
        return {"file": self.file, "start": start, "end": self.file["size"] if end is None else end}

    def reader(self, start=0, end=None):
        return SplitReader(self.split(start, end), self.format)

    def uploaded_reader(self, start=0, end=None):
        copy = self.path.with_name("uploaded")
        copy.unlink(missing_ok=True)  # ext4 sends a file that is overwritten to the disk at once
        copy.write_bytes(b"".join(export(self.split(start, end), self.format)))
        return SplitReader(self.split(start, end), self.format, copy=str(copy))

    def records(self, start=0, end=None):
        return [record for batch in self.reader(start, end).batches() for record in batch]

    def piped(self, start=0, end=None):
        return b"".join(self.reader(start, end).blocks())

    def refusal(self, start=0, end=None):
        """The whole error as one line, with the file named by its last part."""
        with pytest.raises(BadInput) as caught:
            self.records(start, end)
        place = caught.value.details["input"]
        assert place.startswith(str(self.path))
        place = place.removeprefix(f"{self.path.parent}/")
        return f"{place}: {caught.value.message}; {caught.value.details['next']}"


@pytest.fixture
def plan(tmp_path):
    def write_and_plan(content: bytes | str, *format_, file="data", **options):
        path = tmp_path / file
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Planned(path, *format_, **options)

    return write_and_plan


@pytest.fixture
def plan_real_data():
    folder = Path(__file__).resolve().parents[4] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return lambda pattern, name: [Planned(path, name) for path in sorted(folder.glob(pattern))]
