"""From Hadoop's flags and properties to a job."""

import difflib
import os
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sshmr.errors import BadInputPath, UsageError
from sshmr.job.options import Job, current_folder, make_job
from sshmr.streaming.properties import PARTITIONER, Properties, hadoop_rules, known_class
from sshmr.worker.jobapi import MAX_REDUCERS

# fmt: off
SWITCHES = {"lazyOutput", "verbose", "quiet", "help"}
SINGLE = {
    "output", "mapper", "combiner", "reducer", "numReduceTasks", "partitioner", "inputformat",
    "outputformat", "io", "fs", "jt", "mapdebug", "reducedebug", "cluster", "hosts",
}
REPEATABLE = {
    "input", "file", "files", "archives", "cmdenv", "D", "libjars", "shared-input", "upload",
}
ALIASES = {
    "jobconf": "D", "cacheFile": "files", "cacheArchive": "archives", "info": "help",
    "c": "cluster", "H": "hosts", "q": "quiet", "v": "verbose", "h": "help",
}
# fmt: on
# So that the shell may expand a pattern.
TAKE_SEVERAL = {"input", "file", "files", "archives", "shared-input", "upload"}
REFUSED = {
    "inputreader": "read whole files with sshmr run --format whole",
    "conf": "give its properties with -D",
    "background": "leave it out, and end the command with &",
}

DEFAULT_ATTEMPTS = 4
_REDUCERS = "mapreduce.job.reduces"
_IDLE_FLAGS = ("libjars", "jt", "mapdebug", "reducedebug")
_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.DOTALL)
_SCHEME = re.compile(r"[A-Za-z][\w+.-]*:/")
_CLASS = re.compile(r"([a-z_]\w*\.)+[A-Z][\w$]*[a-z][\w$]*")
_IDENTITY = {
    "org.apache.hadoop.mapred.lib.IdentityMapper",
    "org.apache.hadoop.mapred.lib.IdentityReducer",
}


class Arguments(dict[str, list[str]]):
    """Each flag's values. Click and argparse would read `-combinr` as `-c ombinr`."""

    def __init__(self, words: Sequence[str]) -> None:
        rest = deque(words)
        while rest:
            word = rest.popleft()
            flag, attached = _flag_in(word)
            if flag in SINGLE and flag in self:
                raise UsageError(f"{word} is given twice", next="keep one")
            values = self.setdefault(flag, [])
            if flag in SWITCHES:
                if attached is not None:
                    raise UsageError(f"{word.partition('=')[0]} takes no value")
                continue
            if attached is None and (not rest or _is_flag(rest[0])):
                raise UsageError(f"{word} needs a value", next="see sshmr streaming -help")
            values.append(rest.popleft() if attached is None else attached)
            while flag in TAKE_SEVERAL and rest and not rest[0].startswith("-"):
                values.append(rest.popleft())

    def all(self, flag: str) -> list[str]:
        return self.get(flag, [])

    def one(self, flag: str) -> str | None:
        return next(iter(self.all(flag)), None)

    def settings(self, flag: str) -> list[tuple[str, str]]:
        pairs = [setting.partition("=") for setting in self.all(flag)]
        for number, (name, equals, _) in enumerate(pairs, 1):
            if not equals or name.split() != [name]:  # not shown, as it may hold a secret
                raise UsageError(f"-{flag} number {number} is not NAME=VALUE")
        return [(name, value) for name, _, value in pairs]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-") in {*SWITCHES, *SINGLE, *REPEATABLE, *ALIASES}


def _flag_in(word: str) -> tuple[str, str | None]:
    """Returns the flag's name, and a value that is part of the same word."""
    if not word.startswith("-"):
        raise UsageError(
            f"{word!r} belongs to no flag",
            next="put a command with arguments in quotes, and leave out `hadoop jar ....jar`",
        )
    if word.startswith("-D") and word != "-D":
        return "D", word[2:]
    name, equals, value = word.lstrip("-").partition("=")
    if name in REFUSED:
        raise UsageError(f"-{name} is not supported", next=REFUSED[name])
    if not _is_flag(f"-{name}"):
        close = difflib.get_close_matches(name, [*SWITCHES, *SINGLE, *REPEATABLE], 1, 0.75)
        advice = f"did you mean -{close[0]}?" if close else "put a command with arguments in quotes"
        raise UsageError(f"unknown flag {word}", next=f"{advice}\nsee sshmr streaming -help")
    return ALIASES.get(name, name), value if equals else None


def translate(arguments: Arguments) -> tuple[Job, list[str]]:
    """Returns the job, and the flags and properties that it ignores."""
    if not any(flag in arguments for flag in ("input", "shared-input", "upload")):
        raise UsageError("-input is missing", next="see sshmr streaming -help")
    if "output" not in arguments:
        raise UsageError("-output is missing", next="name a new folder with -output")
    for flag, only in (("inputformat", "TextInputFormat"), ("outputformat", "TextOutputFormat")):
        known_class(arguments.one(flag) or only, f"-{flag}", only)
    for flag, harmless in (("io", ("text",)), ("fs", ("local", "file:///"))):
        if (value := arguments.one(flag)) and value not in harmless:
            raise UsageError(f"-{flag} {value} is not supported", next=f"use -{flag} {harmless[0]}")
    current_folder()  # relative paths need one
    properties = _properties(arguments)
    reducers = properties.number(_REDUCERS, 1, 0, MAX_REDUCERS)
    files, archives = _shipped(arguments)
    aggregate = arguments.one("reducer") == "aggregate"
    # With no reducers, Hadoop runs nothing but the mapper. The aggregator is its own combiner.
    roles = ("mapper", "combiner", "reducer") if reducers and not aggregate else ("mapper",)
    fails_on_status = properties.switch("stream.non.zero.exit.is.failure", True)
    # The higher of the two limits holds, since sshmr has one for both kinds of task.
    limits = ("mapreduce.map.maxattempts", "mapreduce.reduce.maxattempts")
    attempts = (properties.number(name, 1, 1) for name in limits if properties.text(name))
    job = make_job(
        **{role: _command(role, arguments.one(role), files) for role in roles},
        reducers=reducers,
        input=_input_patterns(arguments.all("input")),
        shared_input=_input_patterns(arguments.all("shared-input")),
        upload=arguments.all("upload"),
        output=_plain_path(arguments.one("output") or ""),
        named_files=files,
        env={**properties.variables(), **dict(arguments.settings("cmdenv"))},
        ok_exit=() if fails_on_status else tuple(range(1, 256)),
        retries=max(attempts, default=DEFAULT_ATTEMPTS) - 1,
        task_timeout=properties.number("mapreduce.task.timeout", 600_000, 0) / 1000,
        hadoop=hadoop_rules(properties, aggregate, archives, "lazyOutput" in arguments),
    )
    idle = [*_IDLE_FLAGS, *(["combiner"] * ("combiner" not in roles))]
    if not reducers and arguments.one("reducer") != "NONE":
        idle.append("reducer")
    return job, [*(f"-{flag}" for flag in idle if flag in arguments), *properties.ignored()]


def _properties(arguments: Arguments) -> Properties:
    """Gathers the properties. A flag overrides the one that it stands for."""
    properties = Properties([(_REDUCERS, "1"), *arguments.settings("D")])
    for flag, name in (("numReduceTasks", _REDUCERS), ("partitioner", PARTITIONER)):
        if (value := arguments.one(flag)) is not None:
            properties.set(name, value, f"-{flag}")
    if arguments.one("reducer") == "NONE":
        properties.set(_REDUCERS, "0", "-reducer")
    return properties


def _shipped(arguments: Arguments) -> tuple[dict[str, str], list[str]]:
    """Every file's path by its name, and the names of the archives among them."""
    archives = list(_named_files(arguments.all("archives")))
    if folders := [path for _, path in archives if os.path.isdir(path)]:
        raise UsageError(f"{folders[0]} is a folder, not an archive", next="ship it with -files")
    files: dict[str, str] = {}
    for name, path in [*_named_files([*arguments.all("file"), *arguments.all("files")]), *archives]:
        if files.setdefault(name, path) != path:
            raise UsageError(f"two shipped files are named {name}", next="rename one: PATH#NAME")
    return files, list(dict(archives))


def _command(role: str, text: str | None, shipped: Mapping[str, str]) -> str | None:
    """The command's words, quoted for shlex. None passes the records through."""
    if text is None or text.strip() in _IDENTITY:
        return None
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        name, *arguments = lexer
    except ValueError:
        raise UsageError(f"-{role} is empty, or has an unclosed quote", command=text) from None
    if name not in shipped:
        if _CLASS.fullmatch(name) and not arguments:
            raise UsageError(
                f"the Java class {name} is not supported", next=f"give -{role} a command"
            )
        # As in `-file src/map.py -mapper src/map.py`, where a host has only map.py.
        names = {path: alias for alias, path in shipped.items()}
        name = names.get(os.path.abspath(name), name)
    return shlex.join([name, *arguments])


def _plain_path(text: str, error: type[UsageError] = UsageError) -> str:
    if match := _FILE_URI.fullmatch(text):
        return match[1]
    if _SCHEME.match(text):
        raise error(
            f"{text} is not supported: sshmr uses plain files only",
            next="give a path or a file:/// URI; `hadoop fs -get` copies files out",
        )
    if not text:
        raise error("a path is empty", next="look for an unset variable or a stray comma")
    return text


def _input_patterns(lists: Iterable[str]) -> list[str]:
    """Splits the lists at their commas, except for those between braces."""
    patterns: list[str] = []
    for text in lists:
        depth = 0
        for piece in text.split(","):
            patterns.append(f"{patterns.pop()},{piece}" if depth > 0 else piece)
            depth += piece.count("{") - piece.count("}")
    return [_plain_path(pattern, BadInputPath) for pattern in patterns]


def _named_files(lists: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each file's name in the task's folder, and its path here."""
    for entry in (entry for text in lists for entry in text.split(",")):
        location, _, name = entry.partition("#")
        path = os.path.abspath(os.path.expanduser(_plain_path(location)))
        name = name or os.path.basename(path)
        if "/" in name or name in ("", ".", ".."):
            raise UsageError(f"{entry} needs a plain name after a #, with no folder in it")
        yield name, path
