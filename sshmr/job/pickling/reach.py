"""Finds what of the caller's a job's code can get at: modules, their values, paths and variables.

That travels, and nothing else, since the rest may be large or secret. The search follows objects
as the garbage collector does, and from a function only the names that its code mentions.
"""

import enum
import functools
import gc
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from itertools import chain, filterfalse
from pathlib import Path, PurePath
from types import FrameType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from sshmr.job.inherited import MACHINES_OWN, scripts_text
from sshmr.job.pickling import modules
from sshmr.job.pickling.classes import HINT_READERS, hints_of, own_subclasses

ATOMS = frozenset((int, float, str, bytes, bool, type(None)))
CACHED_FUNCTION = type(functools.cache(len))
_SPECIAL = ModuleType, FunctionType, type, PurePath, dict, logging.Logger, FrameType, ContextVar
# Code with one of these names may reach any attribute of a module that it holds,
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "eval", "__dict__", "getmembers", "attrgetter"}
# with one of these, any of its own globals,
_DYNAMIC = {"globals", "eval", "exec"}
# and with one of these, the globals that its strings name, as in df.query("a > @T").
_EVALUATORS = {"query", "eval", "evaluate", "sql", "execute"}
ARGV_READERS = {"argv", "parse_args", "parse_known_args", "parse_intermixed_args", "from_cli"}
PROCESS_STARTERS = {"subprocess", "system", "popen", "Popen", "check_output", "check_call"}
_VARIABLE_READERS = {"environ", "getenv", "BaseSettings"}
_INTERPRETERS_OWN = re.compile(r"__.*__|_+(\d*|i+\d*|[iod]h)|In|Out|exit|quit|get_ipython")
_SECRET_NAME = re.compile(r"secret|passw|credential|apikey|(^|_)(token|pass|pwd?|key)$", re.I)
_WITHOUT_SETTINGS = {"sshmr", *sys.stdlib_module_names} - {"calendar", "mimetypes", "sqlite3"}
_SECRET_WORDS = r"passw|secret|api_?key|_token\b"


class Reach:
    def __init__(self, things: list[Any], data: Iterable[object] = (), is_job: bool = True) -> None:
        """A whole job also imports the modules that the script has loaded for their effects."""
        self.names: set[str] = set()  # that the functions mention
        self.all_names: set[str] = set()  # those, and the others in the files of their modules
        self.strings: set[str] = set()  # in their code, and in the files of their modules
        self.texts: set[str] = set()  # the strings and paths among the values
        self.specs: dict[str, ModuleSpec] = {}  # of all that a host may import from the caller
        # The caller's modules, classes and functions, with the attributes that the code may use.
        self.attributes: dict[Any, set[str]] = {}
        with_effects = modules.with_effects() if is_job else ()
        self.with_effects = list(filterfalse(_SECRET_NAME.search, with_effects))
        self._classes: list[type] = []
        self._held: set[str] = set()  # the modules that the code has as objects
        self._open: set[str] = set()  # those whose functions look globals up by computed names
        # The names of all imports, and whether each has been followed.
        self.imports = dict.fromkeys(modules.imported_modules(self.with_effects, None), False)
        self.seen: dict[int, Any] = {}  # all that it met, by id
        self._walk(things)
        self._walk(list(data), is_data=True)
        while self._follow_imports() or self._follow_names():
            pass
        self.all_names |= self.names

    @property
    def words(self) -> set[str]:
        text = " ".join(self.strings)
        return {*re.findall(r"[\w.-]+", text), *re.findall(r"\w+", text)}

    @functools.cached_property
    def packages(self) -> set[str]:
        """The installed ones that the code uses. The standard library has few settings."""
        things = chain(self.seen.values(), set(map(type, self.seen.values())))
        tops = {*map(modules.package_of, things), *self.imports} - _WITHOUT_SETTINGS
        return {top for top in tops if top in sys.modules and not modules.is_own(sys.modules[top])}

    def bindings(self) -> Iterator[tuple[Any, str, object]]:
        """The namespace, name and value of each of the `attributes`."""
        return ((vars(o), n, vars(o)[n]) for o, names in self.attributes.items() for n in names)

    def _walk(self, level: list[Any], is_data: bool = False) -> None:
        """In data only code matters, which the collector tracks."""
        while level := list(filter(gc.is_tracked, level)) if is_data else level:
            self.texts.update(text for text in level if type(text) is str)
            new = {id(thing): thing for thing in level if type(thing) not in ATOMS}
            level = [new[key] for key in new.keys() - self.seen.keys()]
            self.seen |= new
            kinds = {kind for kind in set(map(type, level)) if issubclass(kind, _SPECIAL)}
            others = gc.get_referents(*(thing for thing in level if type(thing) not in kinds))
            level = [*others, *chain(*(self._parts(t) for t in level if type(t) in kinds))]

    def _parts(self, thing: Any) -> Iterable[object]:
        if isinstance(thing, dict):
            return *dict.keys(thing), *gc.get_referents(thing)
        if isinstance(thing, ContextVar):
            return value_of(thing)
        if isinstance(thing, PurePath):
            return [str(thing)]
        if isinstance(thing, ModuleType):
            self._held.add(thing.__name__)
            self._note_owner(thing, thing.__name__)
        if isinstance(thing, type):
            self._classes.append(thing)
            if self._note_owner(thing, thing.__module__):
                return type(thing), *thing.__bases__, *vars(thing).values()
        if isinstance(thing, FunctionType):
            self._note_owner(thing, thing.__module__)
            parts = thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)
            return *parts, *self._note_code(thing)
        return ()

    def _note_owner(self, owner: object, home: str) -> bool:
        if is_own := modules.is_own(module := sys.modules.get(home)):
            self.attributes.setdefault(module, set())
            if modules.is_imported(module):
                self.attributes.setdefault(owner, set())
                self._note_imports([home], None)
        return is_own

    def _note_code(self, function: FunctionType) -> list[object]:
        """Returns the globals that it uses, and the loaded modules that it imports."""
        names, found = function.__globals__, modules.mentions(function.__code__)
        home = str(names.get("__name__"))
        self.names |= {home} & PROCESS_STARTERS
        if home in sys.modules and not self._note_owner(function, home):
            return []
        used = [names[name] for name in found.globals if name in names]
        self.names |= found.names | {text for text in used if type(text) is str}
        self.strings |= found.strings
        used += hints_of(function) if self.names & HINT_READERS else ()
        if _DYNAMIC.intersection(found.globals) or found.names & {"modules", "f_globals"}:
            self._open.add(home)
        return used + self._note_imports(found.imports, names.get("__package__"))

    def _note_imports(self, imports: list[str], package: str | None) -> list[object]:
        if "*" in imports and not package:
            folders = [path for path in map(os.path.abspath, sys.path) if os.path.isdir(path)]
            beside = pkgutil.iter_modules(f for f in folders if modules.is_own_path("", f))
            names = [module.name for module in beside] + list(filter(str.isidentifier, self.words))
            imports = [*imports, *filterfalse(_SECRET_NAME.search, names)]
        if "*" in imports:  # the caller may have set values in any that it has loaded
            words, top = self.words, (package or "").partition(".")[0]
            near = {*(word.partition(".")[0] for word in (*imports, *words)), package}
            near |= {f"{top}.{w.strip('.')}".rstrip(".") for w in words}  # as in "..models."
            own = (n for n in list(sys.modules) if near & set(modules.imported_modules([n], None)))
            own = (name for name in own if modules.is_imported(sys.modules.get(name)))
            imports = [*imports, *filterfalse(_SECRET_NAME.search, own)]
        names = list(modules.imported_modules(imports, package))
        self.imports = dict.fromkeys(names, False) | self.imports
        return list(map(sys.modules.get, names))

    def _follow_imports(self) -> bool:
        """All of a module's file counts, since its top level may call any of its functions."""
        for name, spec in list(self.specs.items()) if "*" in self.imports else ():
            inner = pkgutil.iter_modules(spec.submodule_search_locations or [], f"{name}.")
            self._note_imports([module.name for module in inner], None)
        pending = [name for name, followed in self.imports.items() if not followed]
        self.imports |= dict.fromkeys(pending, True)
        for name in pending:
            if own := modules.find_own_module(name):
                self.specs[name], found = own, modules.read_module(own.origin).mentions
                self.strings |= found.strings
                self.all_names |= found.names
                package = name if own.submodule_search_locations else name.rpartition(".")[0]
                loaded = self._note_imports(found.imports, package)
                if name not in sys.modules:  # so its functions cannot be met as objects
                    self.names |= found.names
                    self._walk(loaded)
        return bool(pending)

    def _follow_names(self) -> bool:
        before = len(self.seen), sum(map(len, self.attributes.values()))
        if "__subclasses__" in self.names:
            self._walk(list(chain(*map(own_subclasses, self._classes))))
        for owner, known in list(self.attributes.items()):
            find = self._globals_in_use if isinstance(owner, ModuleType) else self._data_in_use
            known.update(new := list(find(owner)))
            self._walk([vars(owner)[name] for name in new])
        return before != (len(self.seen), sum(map(len, self.attributes.values())))

    def _globals_in_use(self, module: ModuleType) -> Iterator[str]:
        """Of a script, only those beyond what each of its functions names and takes along."""
        is_script, is_held = modules.is_script(module), module.__name__ in self._held
        is_open = module.__name__ in self._open or (is_held and self.names & _REFLECTION)
        words = self.words if self.names & _EVALUATORS else set()
        for name, value in list(vars(module).items()):
            if name in self.attributes[module] or _INTERPRETERS_OWN.fullmatch(name):
                continue
            is_named = name in self.names and (is_open or is_held or not is_script)
            is_met = id(value) in self.seen and not is_script
            if is_named or is_met or ((is_open or name in words) and not _is_secret(name, value)):
                yield name

    def _data_in_use(self, owner: Any) -> Iterator[str]:
        for name, value in () if isinstance(owner, enum.EnumMeta) else vars(owner).items():
            is_data = type(value) is FunctionType or not hasattr(type(value), "__get__")
            if is_data and name in self.names and not name.startswith("__"):
                yield name

    def variables(self) -> tuple[dict[str, str], list[str]]:
        """Those that travel, and the inherited secrets that a host must have of its own.

        A secret travels only if this process has set it, and a function that the job reaches names
        it. An inherited variable must not be about this machine, and a whole string of the code
        must be its name, or where names may be computed, its prefix or its name in lower case.
        Any word of a script that a subprocess may run counts too, as do folders added to PATH.
        """
        words, strings, sent, needed = self.words, {"TZ", *self.strings, *self.texts}, {}, []
        paths = set(" ".join(strings).split() if self.names & PROCESS_STARTERS else ())
        in_scripts = set(re.findall(r"\w+", scripts_text(paths - {modules.script_path()})))
        stems = strings if self.all_names & _VARIABLE_READERS else set()
        prefixes = tuple(re.findall(r"(?m)^\w+_(?=$|[{%])", "\n".join(stems)))
        stems = stems if self.all_names & {"upper", "BaseSettings"} else set()
        for name, value in os.environ.items():
            is_own = value != _first_environment().get(name)
            is_named = name in strings or name.lower() in stems or name.startswith(prefixes)
            is_used = name in self.names or name in in_scripts
            is_named |= is_own and name.partition("_")[0].lower() in self.packages  # JAX_X for jax
            is_named = (is_named or name in in_scripts) and not MACHINES_OWN.fullmatch(name)
            if is_named or (is_own and (is_used or name in words)):
                is_secret = any(_is_secret(part, value) for part in (name, *name.split("_")))
                if not is_secret or (is_own and name in self.names):
                    sent[name] = value
                elif is_used:
                    needed.append(name)
        if "PATH" not in sent and self.all_names & {"which", *PROCESS_STARTERS}:
            first = _first_environment().get("PATH", "").split(":")
            folders = dict.fromkeys("$PATH" if f in first else f for f in os.get_exec_path())
            sent |= {"PATH": ":".join(folders)} if folders.keys() - {"$PATH"} else {}
        return sent, needed


def value_of(variable: ContextVar[Any]) -> list[Any]:
    """Empty where it has none."""
    with suppress(LookupError):
        return [variable.get()]
    return []


def holds_secret(name: str, value: object) -> bool:
    """Judges a function's cached results, which it may have made of secrets that stay here."""
    if _is_secret(name, {"": value}):
        return True
    own = (v for n, v in os.environ.items() if _SECRET_NAME.search(n) and n[-3:] != "PWD")
    marks = "|".join([_SECRET_WORDS, *(mark for mark in map(re.escape, own) if len(mark) > 3)])
    return bool(re.search(os.fsencode(marks), cloudpickle.dumps(value), re.I))


def _is_secret(name: str, value: object) -> bool:
    """Judges what the code only might use. sshmr's own objects are of no use in a task."""
    is_named_so = isinstance(value, str | bytes | dict) and _SECRET_NAME.search(name)
    if is_named_so or getattr(value, "__module__", "") == "sshmr.api":
        return True
    with suppress(Exception):  # whatever an object's own __reduce__ raises
        content = cloudpickle.dumps(getattr(value, "__code__", value))
        return bool(re.search(rb"://[!-.0-~]{1,200}@\w\w", content))
    return True


@functools.cache
def _first_environment() -> dict[str, str]:
    """The variables with which this process began. Without /proc, those at its first job."""
    with suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)
    return dict(os.environ)
