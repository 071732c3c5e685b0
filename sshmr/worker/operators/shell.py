"""Has a shell run a command as it would at a prompt, but miss no failure inside a pipeline."""

from __future__ import annotations

import fcntl
import os
import shutil
from typing import Iterable

# Not pipefail, which changes what a command does: in `sort | head && b`, sort dies of SIGPIPE
# (141) and b never runs. These traps look at the statuses that bash ignores, before each command
# and at the end of each function and subshell. They report through a pipe, since a subshell's
# status may be ignored too. "$_" comes last so that it keeps its value.
_WATCH_PIPELINES = """\
__watch() {
  while (($# > 2)); do case $1 in %(accepted)s) shift;; *) echo "$1" >&%(fd)d; exit "$1";; esac;
  done;
  [[ $__shell = $BASH_SUBSHELL.${BASHPID-} ]] ||
  { __shell=$BASH_SUBSHELL.${BASHPID-}; trap '__watch "${PIPESTATUS[@]}" "$_"' EXIT; };
};
__shell=; set -T;
trap 'case ${PIPESTATUS[1]-}$__shell in
  $BASH_SUBSHELL.${BASHPID-}) ;; *) __watch "${PIPESTATUS[@]}" "$_";; esac' RETURN DEBUG;
""".replace("\n", " ")  # so that the shell's messages number the command's own lines
_PIPEFAIL_IF_KNOWN = "(set -o pipefail) 2>/dev/null && set -o pipefail; "
# One odd byte in a log makes grep take it for a binary file, drop the matches, and exit 0.
_GREP_AS_TEXT = "".join(f'{g}() {{ command {g} -a "$@"; }}; ' for g in ("grep", "egrep", "fgrep"))
_FIRST_FD_THAT_SCRIPTS_LEAVE_ALONE = 100


class Shell:
    """For one run of one command, whose process must inherit this one's descriptors."""

    def __enter__(self) -> Shell:
        self._reports, writer = os.pipe()
        os.set_blocking(self._reports, False)
        os.set_blocking(writer, False)
        self._writer = fcntl.fcntl(writer, fcntl.F_DUPFD, _FIRST_FD_THAT_SCRIPTS_LEAVE_ALONE)
        os.close(writer)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._reports)
        os.close(self._writer)

    def words(self, command: str, ok_exit: Iterable[int]) -> list[str]:
        if not (bash := shutil.which("bash")):
            return ["/bin/sh", "-c", _PIPEFAIL_IF_KNOWN + _GREP_AS_TEXT + command, "sh"]
        accepted = "|".join(map(str, [0, 141, *ok_exit]))
        # The traps slow a shell loop down, so a command without a pipeline goes without.
        watch = _WATCH_PIPELINES % {"accepted": accepted, "fd": self._writer} * ("|" in command)
        return [bash, "--norc", "-c", watch + _GREP_AS_TEXT + command, "sh"]

    def failure_in_pipeline(self) -> int:
        """The first status that was not accepted, or 0."""
        try:
            return int(os.read(self._reports, 16).split()[0])
        except BlockingIOError:
            return 0
