"""Finds the commands in a line of sh or bash whose exit statuses need a closer look.

Those are the commands of a pipeline, whose statuses a shell drops, and the greps, whose status 1
is an answer. The parser follows the grammar only far enough to tell where each starts and ends,
and which of them may read the shell's input. What it is not sure of, it leaves out.
"""

from __future__ import annotations

import re
from typing import Sequence

_BLANKS = r"(?:[ \t]|\\\n)*(?:#[^\n]*)?"
_WORD_ENDS = r"(?![^ \t\n;&|()<>`])"
_LIST_END = rf"\Z|\)|;[;&]|(?:then|elif|else|fi|do|done|esac|\}}){_WORD_ENDS}"
_REDIRECTION = r"(?:\d+|\{\w+\})?(<<<|<<-?|[<>]&|<>|>[>|]|[<>](?!\())|&>>?"
_FUNCTION = r"function[ \t]+([\w:.-]+)(?:[ \t]*\(\))?|([\w:.-]+)[ \t]*\([ \t]*\)"
_ASSIGNMENT = r"\w+(?:\[.*\])?\+?="
# A grep, after any programs that only start it and pass its status on.
_GREP = (
    r"(?:exec )?"
    r"(?:(?:command|env|nice|ionice|stdbuf|timeout|busybox)(?: (?:-\S*|\d\S*|\w+=\S*))* )*"
    r"(?:/\S*/|\\)?(?:(?:z|bz|xz|lz|zstd)?[ef]?grep|pcre2?grep|ugrep|rg|ag|look)(?: |\Z)"
)
# These read their input once, from a pipe as from a file, and die of SIGPIPE when cut short.
FILTER = re.compile(
    r"(?!.*/(?:dev/(?:stdin|fd)|proc)\b)(?:wc -[lwcm]\Z|(?:/\S*/)?(?:[gmn]?awk|[ef]?grep|z?cat|cut"
    r"|head|jq|paste|rev|sed|sort|tac|tail|tee|tr|uniq)(?: |\Z))",
    re.S,
)
_NO_READER = re.compile(r"(?:cd|echo|export|printf|seq|set)(?: |\Z)")
_STOPS_EARLY = re.compile(r"^\S*(?:head|jq|awk.*exit|sed.*[qQ]|grep.* -\S*[lLmq])", re.S)
# Such texts would show sshmr's wrappers, or be changed by them.
_SEES_ITSELF = re.compile(
    r"BASH_(?:COMMAND|EXECUTION_STRING|SUBSHELL)|\balias \S+=|\bset -\w*x.*2>&1|2>[^|]*\|&", re.S
)
_SHOWS_FUNCTIONS = re.compile(r"\b(?:declare|export|typeset) -\w*f|\bset -\w*a|(?<!-)\btype ")


class UnknownSyntax(Exception):
    """The text is no valid shell, or uses a form that the parser is not sure of."""


class ShellCommand:
    def __init__(self, start: int, end: int, deciders: Sequence[ShellCommand] = ()) -> None:
        self.start, self.end = start, end
        # The commands within whose failure is passed on as this one's, with nothing run after.
        self.deciders = deciders
        self.no_match: int | None = None  # for a grep: the status that only answers "no"
        self.words = ""  # of a simple command, without assignments and redirections
        # The two sides of the pipe that its output goes to. It is the first, or lies within it.
        self.outlet: tuple[ShellCommand, ShellCommand] | None = None


class Script:
    """`whole` stands for the text itself. The lists hold what was found in it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.piped: list[ShellCommand] = []
        self.greps: list[ShellCommand] = []
        self.relays: list[ShellCommand] = []  # places for a cat, before a command that may leave
        self.restarts: list[ShellCommand] = []  # places after which deciders may run once more
        self._readers: list[str] = []  # the commands that have the shell's own input
        self._at = self._loops = 0
        self._functions: dict[str, Sequence[ShellCommand]] = {}
        self._here_documents: list[tuple[str, str]] = []  # operator and delimiter
        self._substituted: Sequence[ShellCommand] = ()  # the deciders of the latest $(...)
        self.whole = ShellCommand(0, len(text), self._list())
        if not self._take(r"\Z") or _SEES_ITSELF.search(text):
            raise UnknownSyntax(text)
        self.only_reader = self._readers[0] if len(self._readers) == 1 else ""
        self.marked = [*self.piped, *self.relays, *self.greps, *self.restarts]

    def _forget(self, start: int) -> None:
        """Leaves the text from there on as it is."""
        for found in self.piped, self.greps, self.relays, self.restarts:
            found[:] = [command for command in found if command.start < start]

    def _read(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern, re.S).match(self.text, self._at):
            self._at = match.end()
        return match

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Reads the next token, if it is this one."""
        before = self._at
        self._read(_BLANKS)
        if not (match := self._read(pattern)):
            self._at = before
        return match

    def _keyword(self, words: str) -> re.Match[str] | None:
        return self._take(f"(?:{words}){_WORD_ENDS}")

    def _expect(self, pattern: str) -> None:
        if not self._take(pattern):
            raise UnknownSyntax(self.text[self._at :])

    def _skip_lines(self) -> None:
        while self._take("\n"):
            documents, self._here_documents = self._here_documents, []
            for operator, delimiter in documents:
                bare = re.sub(r"""['"\\]""", "", delimiter)
                indent = r"\t*" if operator == "<<-" else ""
                while not self._read(rf"{indent}{re.escape(bare)}(?:\n|\Z)|\Z"):
                    while not self._read(r"\n|\Z"):
                        if bare != delimiter or not self._expansion(quoted=True):
                            self._at += 1
        self._read(_BLANKS)

    def _list(self) -> Sequence[ShellCommand]:
        """Like each rule below, returns the deciders of what it has read."""
        deciders: Sequence[ShellCommand] = ()
        self._skip_lines()
        while not self._read(f"(?={_LIST_END})"):
            start, deciders = self._at, self._pipeline()
            while operator := self._take(r"&&|\|\|"):
                self._skip_lines()
                following = self._pipeline()
                deciders = [*deciders, *following] if operator[0] == "&&" else following
            if self._take("&"):
                deciders = ()
                if re.search(r"\bkill\b", self.text):  # which would reach only a wrapper
                    self._forget(start)
            may_repeat = deciders and (self._loops or self._functions)
            if may_repeat and not re.search(r"PIPESTATUS|\$_", self.text[start : self._at]):
                self.restarts.append(ShellCommand(start, start, deciders))
            self._take(r";(?![;&])")
            self._skip_lines()
        return deciders

    def _pipeline(self) -> Sequence[ShellCommand]:
        self._take(r"time[ \t]+(?=[{(!]|(?:for|while|until|if|case)\s)")
        negated = self._keyword("!")
        commands = [self._command()]
        readers = len(self._readers)
        while self._take(r"\|(?!\|)&?"):
            self._skip_lines()
            commands.append(self._command())
            self._connect(*commands[-2:])
        del self._readers[readers:]
        last = commands[-1]
        if len(commands) > 1:
            # With lastpipe, the last command sets the shell's own variables, so it is left alone.
            self.piped += commands[:-1] if "lastpipe" in self.text else commands
        if negated:
            greps = [grep for grep in self.greps[-1:] if grep.end == last.end]
            for grep in greps:
                grep.no_match = 0
            return greps
        if last not in self.piped[-1:]:
            return last.deciders
        return commands if "pipefail" in self.text else [last]

    def _connect(self, writer: ShellCommand, reader: ShellCommand) -> None:
        is_plain = FILTER.match(writer.words) or _NO_READER.match(writer.words)
        may_leave = _STOPS_EARLY.match(reader.words) or not FILTER.match(reader.words)
        if may_leave and not (is_plain or re.search("PIPESTATUS|pipefail", self.text)):
            self.relays.append(reader := ShellCommand(reader.start, reader.start))
        for command in (writer, *self.piped):
            if writer.start <= command.start < writer.end:
                command.outlet = command.outlet or (writer, reader)

    def _command(self) -> ShellCommand:
        self._read(_BLANKS)
        start = self._at
        if name := self._take(_FUNCTION):
            self._skip_lines()
            self._functions[name[1] or name[2]] = self._command().deciders
            if _SHOWS_FUNCTIONS.search(self.text):
                self._forget(start)
            return ShellCommand(start, self._at)
        if (deciders := self._compound()) is None:
            return self._simple()
        while self._redirection():
            pass
        return ShellCommand(start, self._at, deciders)

    def _compound(self) -> Sequence[ShellCommand] | None:
        if self._arithmetic():
            return ()
        if self._take(r"\("):
            return self._until(r"\)")
        if self._keyword(r"\{"):
            return self._until(r"\}")
        if self._keyword(r"\[\["):
            while not self._keyword(r"\]\]"):
                if not self._word():
                    self._expect(r"[\n&|()<>]")
            return ()
        if self._keyword("if"):
            return self._branches()
        if self._keyword("case"):
            return self._cases()
        if self._keyword("while|until"):
            self._until("do")
            return self._loop("done")
        if self._keyword("for|select"):
            while not (self._keyword("do") or self._take(r"\{\s")):
                if not (self._arithmetic() or self._word()):
                    self._expect(r"[;\n]")
            return self._loop(r"done|\}")
        return None

    def _loop(self, closer: str) -> Sequence[ShellCommand]:
        self._readers += ["", ""]  # any reader within may be started many times
        self._loops += 1
        deciders = self._until(closer)
        self._loops -= 1
        return deciders

    def _until(self, closer: str) -> Sequence[ShellCommand]:
        deciders = self._list()
        self._expect(closer)
        return deciders

    def _branches(self) -> Sequence[ShellCommand]:
        self._until("then")
        deciders = self._list()
        if self._keyword("elif"):
            return [*deciders, *self._branches()]
        self._keyword("else")
        return [*deciders, *self._until("fi")]

    def _cases(self) -> Sequence[ShellCommand]:
        deciders: list[ShellCommand] = []
        self._word()
        self._skip_lines()
        self._expect("in")
        self._skip_lines()
        while not self._keyword("esac"):
            self._take(r"\(")
            while self._word() and self._take(r"\|"):
                pass
            self._expect(r"\)")
            deciders += self._list()
            self._take(r";;&?|;&")
            self._skip_lines()
        return deciders

    def _simple(self) -> ShellCommand:
        begin, start = self._at, self._at
        words: list[str] = []
        self._substituted = ()
        while (is_redirection := self._redirection()) or (word := self._word()):
            if not is_redirection and (words or not re.match(_ASSIGNMENT, word)):
                start = start if words else self._at - len(word)
                words.append(word)
        if self._at == begin:
            raise UnknownSyntax(self.text[begin:])
        command = ShellCommand(begin, self._at, () if words else self._substituted)
        command.words = " ".join(words)
        if words and not _NO_READER.match(command.words):
            self._readers.append(command.words)
        if words and words[0] in self._functions:
            command.deciders = self._functions[words[0]]
        elif re.match(_GREP, command.words):
            self.greps.append(grep := ShellCommand(start, self._at))
            grep.no_match, command.deciders = 1, [grep]
        return command

    def _redirection(self) -> bool:
        if operator := self._take(_REDIRECTION):
            target = self._word()
            if operator[1] in ("<<", "<<-"):
                self._here_documents.append((operator[1], target))
        return bool(operator)

    def _word(self) -> str:
        before = self._at
        self._read(_BLANKS)
        start = self._at
        while True:
            if self._read(r"[<>]\("):
                self._until(r"\)")
            elif self._at > start and self._read(r"(?<=[=?*+@!])\("):  # an array, or a pattern
                self._enclosed(")")
            elif not (self._read(r"""[^ \t\n;&|()<>'"`$\\]+""") or self._expansion(quoted=False)):
                break
        word = self.text[start : self._at]
        if re.fullmatch(r"""(?:\w+|[^'"]*\$)\[[^\]]*""", word):  # a[1|2]= or $[1|2]
            raise UnknownSyntax(word)
        self._at = self._at if word else before
        return word

    def _expansion(self, quoted: bool) -> bool:
        """Reads an escape, a quotation or a substitution, if one starts here."""
        if not quoted and self._read(r"'[^']*'|\$'(?:\\.|[^\\'])*'"):
            return True
        if not quoted and self._read('"'):
            self._enclosed('"', quoted=True)
        elif self._read(r"\$\{"):
            self._enclosed("}", quoted)
        elif self._read(r"\$(?=\()"):
            if not self._arithmetic():
                self._at += 1
                self._substituted = self._until(r"\)")
        elif found := self._read(r"`((?:\\.|[^\\`])*)`"):
            self._backquoted(found)
        else:
            return bool(self._read(r"\\.?|\$\$?"))
        return True

    def _backquoted(self, found: re.Match[str]) -> None:
        if re.search(r"""\\[$`"\\\n]""", found[1]):  # the shell parses it without the backslashes
            self._substituted = ()
            self._readers += ["", ""]
            return
        text, self.text, self._at = self.text, self.text[: found.end(1)], found.start(1)
        self._substituted = self._until(r"\Z")
        self.text, self._at = text, found.end()

    def _enclosed(self, closer: str, quoted: bool = False) -> None:
        while not self._read(re.escape(closer)):
            if closer == ")" and self._read(r"\("):
                self._enclosed(")")
            elif closer == ")" and self._read(r"(?<=[ \t\n])#[^\n]*"):
                continue
            elif closer == "}" and self._read('"'):
                self._enclosed('"', quoted=True)
            elif not (self._expansion(quoted) or self._read(".")):
                raise UnknownSyntax(f"no closing {closer}")

    def _arithmetic(self) -> bool:
        """Reads ((...)), unless the two parentheses turn out to open two subshells."""
        before = self._at
        if self._take(r"\(\("):
            self._enclosed(")")
            if self._read(r"\)"):
                return True
            self._forget(before)
        self._at = before
        return False
