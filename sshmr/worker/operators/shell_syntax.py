"""Finds the commands in a line of sh or bash whose exit statuses need a closer look.

Those are the commands of a pipeline, whose statuses a shell drops, and the greps, whose status 1
is an answer. The parser follows the grammar only far enough to tell where each starts and ends.
"""

from __future__ import annotations

import re
from typing import Sequence

_BLANKS = r"(?:[ \t]|\\\n)*(?:#[^\n]*)?"
_WORD_ENDS = r"(?![^ \t\n;&|()<>`])"
_LIST_END = rf"\Z|\)|;[;&]|(?:then|elif|else|fi|do|done|esac|\}}){_WORD_ENDS}"
_REDIRECTION = r"(?:\d+|\{\w+\})?(<<<|<<-?|[<>]&|<>|>[>|]|[<>](?!\())|&>>?"
_ASSIGNMENT = r"\w+(?:\[.*\])?\+?="
# A grep, after any programs that only start it and pass its status on.
_GREP = (
    r"(?:exec )?"
    r"(?:(?:command|env|nice|ionice|stdbuf|timeout|busybox)(?: (?:-\S*|\d\S*|\w+=\S*))* )*"
    r"(?:/\S*/|\\)?(?:(?:z|bz|xz|lz|zstd)?[ef]?grep|pcre2?grep|ugrep|rg|ag|look)(?: |\Z)"
)


class UnknownSyntax(Exception):
    """The text is no valid shell, or uses a form that the parser does not know."""


class ShellCommand:
    def __init__(self, start: int, end: int, deciders: Sequence[ShellCommand] = ()) -> None:
        self.start, self.end = start, end
        # The commands within whose failure is passed on as this one's, with nothing run after.
        self.deciders = deciders
        self.no_match: int | None = None  # for a grep: the status that only answers "no"


class Script:
    """`piped` and `greps` list what was found, and `whole` stands for the text itself."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.piped: list[ShellCommand] = []
        self.greps: list[ShellCommand] = []
        self._at = 0
        self._functions: dict[str, Sequence[ShellCommand]] = {}
        self._here_documents: list[tuple[str, str]] = []  # operator and delimiter
        self._substituted: Sequence[ShellCommand] = ()  # the deciders of the latest $(...)
        self._in_backquotes = False
        self.whole = ShellCommand(0, len(text), self._list())
        self._expect(r"\Z")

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
                self._here_document(operator, delimiter)
        self._read(_BLANKS)

    def _here_document(self, operator: str, delimiter: str) -> None:
        bare = re.sub(r"""['"\\]""", "", delimiter)
        indent = r"\t*" if operator == "<<-" else ""
        while not self._read(rf"{indent}{re.escape(bare)}(?:\n|\Z)|\Z"):
            while not self._read(r"\n|\Z"):
                if bare != delimiter or not self._expansion(quoted=True):
                    self._at += 1

    def _list(self) -> Sequence[ShellCommand]:
        """Like each rule below, returns the deciders of what it has read."""
        deciders: Sequence[ShellCommand] = ()
        end = f"(?={_LIST_END}|`)" if self._in_backquotes else f"(?={_LIST_END})"
        self._skip_lines()
        while not self._read(end):
            deciders = self._pipeline()
            while operator := self._take(r"&&|\|\|"):
                self._skip_lines()
                following = self._pipeline()
                deciders = [*deciders, *following] if operator[0] == "&&" else following
            if self._take("&"):
                deciders = ()
            self._take(r";(?![;&])")
            self._skip_lines()
        return deciders

    def _pipeline(self) -> Sequence[ShellCommand]:
        self._take(r"time[ \t]+(?=[{(!]|(?:for|while|until|if|case)\s)")
        negated = self._keyword("!")
        commands = [self._command()]
        while self._take(r"\|(?!\|)&?"):
            self._skip_lines()
            commands.append(self._command())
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

    def _command(self) -> ShellCommand:
        self._read(_BLANKS)
        start = self._at
        if name := self._take(
            r"function[ \t]+([\w:.-]+)(?:[ \t]*\(\))?|([\w:.-]+)[ \t]*\([ \t]*\)"
        ):
            self._skip_lines()
            self._functions[name[1] or name[2]] = self._command().deciders
            return ShellCommand(start, self._at)
        if (deciders := self._compound()) is None:
            deciders = self._simple()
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
            return self._until("done")
        if self._keyword("for|select"):
            while not (self._keyword("do") or self._take(r"\{\s")):
                if not (self._arithmetic() or self._word()):
                    self._expect(r"[;\n]")
            return self._until(r"done|\}")
        return None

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

    def _simple(self) -> Sequence[ShellCommand]:
        begin, start = self._at, self._at
        words: list[str] = []
        self._substituted = ()
        while True:
            if self._redirection():
                continue
            if not (word := self._word()):
                break
            if words or not re.match(_ASSIGNMENT, word):
                start = start if words else self._at - len(word)
                words.append(word)
        if self._at == begin:
            raise UnknownSyntax(self.text[begin:])
        if not words:
            return self._substituted
        if words[0] in self._functions:
            return self._functions[words[0]]
        if not re.match(_GREP, " ".join(words)):
            return ()
        self.greps.append(grep := ShellCommand(start, self._at))
        grep.no_match = 1
        return [grep]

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
        elif not self._in_backquotes and self._read("`"):
            self._in_backquotes = True
            self._substituted = self._until("`")
            self._in_backquotes = False
        else:
            return bool(self._read(r"\\.?|\$\$?"))
        return True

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
        before, piped, greps = self._at, len(self.piped), len(self.greps)
        if self._take(r"\(\("):
            self._enclosed(")")
            if self._read(r"\)"):
                return True
        self._at, self.piped[piped:], self.greps[greps:] = before, [], []
        return False
