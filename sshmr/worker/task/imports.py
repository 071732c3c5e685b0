"""Lets a task find the job's packages, and says what to do about a module that is missing."""

from __future__ import annotations

import os
import site
import sys
from importlib import machinery
from types import CodeType

# Well-known modules whose distribution has another name. Installing the module's own name would
# fail, or fetch a stranger's package.
_DISTRIBUTIONS = {
    "Bio": "biopython",
    "Crypto": "pycryptodome",
    "MySQLdb": "mysqlclient",
    "OpenSSL": "pyopenssl",
    "PIL": "pillow",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "fitz": "pymupdf",
    "git": "gitpython",
    "jwt": "pyjwt",
    "magic": "python-magic",
    "mpl_toolkits": "matplotlib",
    "pkg_resources": "setuptools",
    "pptx": "python-pptx",
    "psycopg2": "psycopg2-binary",
    "pywt": "pywavelets",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
}


def advice_on_missing(module: str) -> str:
    top = module.partition(".")[0]
    name = _DISTRIBUTIONS.get(top, top)
    return (
        f'send it with --with {name} (in the library, packages=["{name}"]); '
        "a module of your own goes with --file"
    )


class _CachingLoader(machinery.SourceFileLoader):
    """The worker writes no bytecode on a host. In its own cache it may, for faster imports."""

    def get_code(self, fullname: str) -> CodeType | None:
        sys.dont_write_bytecode = False
        try:
            return super().get_code(fullname)
        finally:
            sys.dont_write_bytecode = True


def use_environment(folder: str, position: int) -> None:
    """Puts the environment's modules at `position` in sys.path, and its programs first in PATH."""
    if folder in sys.path:
        return
    make_finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_CachingLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def find_within(path: str) -> machinery.FileFinder:
        if not (path + os.sep).startswith(folder + os.sep):
            raise ImportError
        return make_finder(path)  # type: ignore[return-value]

    sys.path_hooks.insert(0, find_within)
    sys.path.insert(position, folder)
    site.addsitedir(folder)  # for its .pth files
    for name, first in ("PATH", os.path.join(folder, "bin")), ("PYTHONPATH", folder):
        os.environ[name] = os.pathsep.join(filter(None, [first, os.environ.get(name)]))
