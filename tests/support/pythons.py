"""Other Pythons, for hosts that do not run the coordinator's."""

import functools
import glob
import os
import shutil
import subprocess
import sys

from tests.support.tiers import require


@functools.cache
def _by_version():
    named = filter(None, os.environ.get("SSHMR_TEST_PYTHONS", "").split(":"))
    on_path = filter(None, (shutil.which(f"python3.{minor}") for minor in range(8, 20)))
    from_pyenv = glob.glob(os.path.expanduser("~/.pyenv/versions/3.*/bin/python"))
    found = {}
    for path in list(named) or [*from_pyenv, *(p for p in on_path if "/shims/" not in p)]:
        asked = subprocess.run([path, "-c", "import sys; print(sys.version_info[1])"], stdout=-1)
        if asked.returncode == 0 and int(asked.stdout) >= 8:
            found[int(asked.stdout)] = path
    return found


def bare_python(folder):
    """Makes a python3 of this version that sees no installed package, nor runs their .pth files."""
    (folder / "pyvenv.cfg").write_text("include-system-site-packages = false\n")
    (python := folder / "python3").symlink_to(os.path.realpath(sys.executable))
    return python


def oldest_and_newest():
    found = _by_version()
    require("Python 3.8", 8 in found, "list interpreters in SSHMR_TEST_PYTHONS, with colons")
    return found[8], found[max(found)]
