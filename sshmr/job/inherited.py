"""What tasks on this machine take from it unasked. Other hosts lack it, and a resume needs it."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from sshmr.errors import UsageError
from sshmr.job.options import Job

# These variables describe a machine or a login, and not the work.
MACHINES_OWN = re.compile(
    r"_|(.*_)?(HOME|DISPLAY|PROXY|VISIBLE_DEVICES|NUM_THREADS)|(.*LIBRARY_|PYTHON|MAN)?PATH|(OLD)?PWD"
    r"|USER(NAME)?|LOGNAME|HOST(NAME)?|TE?MP(DIR)?|SHELL|SHLVL|TERM|COLUMNS|LINES|LANG|VIRTUAL_ENV"
    r"|(LC|XDG|SSH|CONDA|SLURM|PBS|LD|SSHMR|mapreduce)_.*|.*_proxy"
)
_PROGRAM = re.compile(r".*\.(\w*sh|awk|sed|py|pl|rb|jq|js|R)")
_VARIABLE = re.compile(r'(?:\$ENV[{.]|\$\{?|ENVIRON\[")(\w+)\b(?!:?\?)')
_PATH = re.compile(r"""(?<!test )(?<!\[ )(-f *)?(?:"([~/$][^"]*)"|'(/[^']*)'|([~/$][\w./{}-]+))""")


def command_text(job: Job) -> str:
    """The job's commands, and the scripts that it ships for them."""
    commands = " ".join(filter(None, (job.mapper, job.combiner, job.reducer)))
    return commands and f"{commands} {scripts_text(job.file)}"


def scripts_text(paths: Iterable[str]) -> str:
    scripts = map(os.path.abspath, filter(_PROGRAM.fullmatch, paths))
    return os.fsdecode(b" ".join(map(_content, scripts)))


def check_exports(job: Job) -> None:
    """Refuses a variable of the caller's shell, for which a host would put nothing."""
    for name in _VARIABLE.findall(text := command_text(job)):
        is_set = name in job.env or MACHINES_OWN.fullmatch(name) or re.search(rf"\b{name}=", text)
        if name in os.environ and not is_set:
            raise UsageError(
                f"a command uses ${name}, which is set here and does not travel to the hosts",
                next=f'add --env {name}="${name}", or write ${{{name}?}} for a host\'s own value',
            )


def inherited_digests(job: Job, salt: str) -> dict[str, str]:
    """Digests of the programs that the commands name by path, and of the variables in any of it.

    Tasks on this machine take those unasked, and a resume needs them unchanged.
    """
    text, found = f"{job.mapper} {job.combiner} {job.reducer}", {}
    for flag, *spellings in _PATH.findall(text):
        path = os.path.expanduser(os.path.expandvars("".join(spellings)))
        is_program = flag or _PROGRAM.fullmatch(path) or os.access(path, os.X_OK)  # and no log
        if is_program and (content := _content(path)):
            found[path] = content
    shipped = map(_content, filter(_PROGRAM.fullmatch, (job.script or "", *job.file)))
    scripts = (script for script in (*found.values(), *shipped) if b"\0" not in script)
    for word in os.environb.keys() & re.findall(rb"\w+", b" ".join([os.fsencode(text), *scripts])):
        if (name := word.decode()) not in job.env and not MACHINES_OWN.fullmatch(name):
            found[f"${name}"] = os.environb[word]
    return {name: hashlib.sha256(salt.encode() + found[name]).hexdigest() for name in found}


def _content(path: str) -> bytes:
    is_readable = os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.R_OK)
    return Path(path).read_bytes() if is_readable else b""
