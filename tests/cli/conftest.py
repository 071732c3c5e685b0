import sys

import pytest

from sshmr import cli


@pytest.fixture
def sshmr(monkeypatch, capsys):
    """The real entry point in this process, for what starts no job."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["sshmr", *arguments])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code or 0, *capsys.readouterr()

    return call
