import time

import pytest

from tests.sql.chain import Chain


@pytest.fixture
def ask(tmp_path):
    """ask(query, {name: content}, **Chain's options) gives the rows. `ask.last` is the Chain."""

    def run(query, files=(), **options):
        for name, content in dict(files).items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with Chain(query, tmp_path, **{"tasks": 1, **options}) as run.last:
            return run.last.rows(partitions=1)

    return run


@pytest.fixture
def set_zone(monkeypatch):
    """set_zone(TZ) holds for this process's C library too, and only during the test."""
    yield lambda zone: monkeypatch.setenv("TZ", zone)
    monkeypatch.undo()
    time.tzset()
