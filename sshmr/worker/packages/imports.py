"""Lets a task find the job's packages, and says what to do about a module that is missing."""

from __future__ import annotations

import os
import site
import sys
from contextlib import suppress
from importlib import machinery
from types import CodeType

JOB_LINK = "packages"  # in the job's folder, to its entry in the cache
SITE_PACKAGES = "lib/python/site-packages"  # in an entry, whichever Python it is for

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
    sending = f'send it with --with {name} (in the library, packages=["{name}"])'
    return f"{sending}; a module of your own goes with --file"


class CachingLoader(machinery.SourceFileLoader):
    """Writes bytecode for faster imports, but only within sshmr's own folders on a host."""

    folder = ""  # by default, the job's venv

    def get_code(self, fullname: str) -> CodeType | None:
        own = self.folder or os.path.join(sys.prefix, SITE_PACKAGES)
        sys.dont_write_bytecode = not self.path.startswith(own)
        try:
            return super().get_code(fullname)
        finally:
            sys.dont_write_bytecode = True


_PATH_HOOK = machinery.FileFinder.path_hook(
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (CachingLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def entry_of(job_folder: str) -> str:
    """Returns the path of the venv in the cache that the job uses, or else nothing."""
    with suppress(OSError):
        return os.readlink(os.path.join(job_folder, JOB_LINK))
    return ""


def use_packages(job_folder: str, position: int) -> None:
    """Puts the job's packages at `position` in sys.path, and their programs first in PATH."""
    if not (prefix := entry_of(job_folder)):
        # The job runs on the coordinator alone, whose Python has the packages.
        return _prepend("PATH", os.path.dirname(sys.executable))
    if _PATH_HOOK not in sys.path_hooks:
        sys.path_hooks.insert(0, _PATH_HOOK)
    # As if the venv's Python had been started, since packages look for their data under its prefix.
    sys.prefix = sys.exec_prefix = prefix
    sys.executable = os.path.join(prefix, "bin", "python")
    if "sysconfig" in sys.modules:
        sys.modules["sysconfig"].get_config_vars().update(base=prefix, platbase=prefix)
    sys.path.insert(position, folder := os.path.join(prefix, SITE_PACKAGES))
    site.addsitedir(folder)  # for its .pth files
    _prepend("PATH", os.path.join(prefix, "bin"))
    _prepend("PYTHONPATH", folder)


def _prepend(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [folder, os.environ.get(variable)]))
