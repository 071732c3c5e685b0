import itertools
import json
import shlex
import sys

import pytest

from sshmr.cli import main


class Result:
    def __init__(self, folder, stderr):
        self.folder = folder
        self.stderr = stderr

    @property
    def parts(self):
        return {path.name: path.read_bytes() for path in sorted(self.folder.glob("part-*"))}

    @property
    def data(self):
        return b"".join(self.parts.values())

    @property
    def manifest(self):
        return json.loads((self.folder / "_MANIFEST.json").read_text())


@pytest.fixture
def hadoop(local, monkeypatch, capfd):
    """hadoop(line, data): `sshmr streaming LINE` in this process, with data as its input."""
    monkeypatch.chdir(local.folder)
    monkeypatch.setenv("TMPDIR", str(local.scratch))
    numbers = itertools.count()

    def run(line, data=None, status=0):
        words, number = shlex.split(line), next(numbers)
        if data is not None:
            words += ["-input", str(local.write(f"input{number}", data))]
        if "-output" not in words:
            words += ["-output", f"out{number}"]
        monkeypatch.setattr(sys, "argv", ["sshmr", "streaming", *words])
        with pytest.raises(SystemExit) as exit:
            main()
        stderr = capfd.readouterr().err
        assert exit.value.code == status, stderr
        return Result(local.folder / f"out{number}", stderr)

    return run
