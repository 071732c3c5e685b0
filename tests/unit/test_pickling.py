"""Pickled code gives the same results under other Pythons."""

import ast
import os
import subprocess
import sys

import pytest

from tests.support.pythons import oldest_and_newest
from tests.support.site import REPOSITORY

MODULES = {
    "cfg.py": """
import sqlite3, threading
K, TABLE, LOCK = 1, {"a": 1}, threading.Lock()
DB = sqlite3.connect(":memory:")
class Settings:
    depth = 1
def scaled(n):
    with LOCK:
        return K * n
""",
    "enums.py": """
import enum
class Coordinate(bytes, enum.Enum):
    def __new__(cls, value, label):
        member = bytes.__new__(cls, [value])
        member._value_, member.label = value, label
        return member
    X = 0, "across"
    ALSO_X = 0, "again"
    Y = 1, "up"
class Numbered(enum.Enum):
    def __new__(cls, *_):
        member = object.__new__(cls)
        member._value_ = len(cls.__members__) + 1
        return member
    def __init__(self, name, weight): self.weight = weight
class Metal(Numbered):
    IRON = "Fe", 56
    GOLD = "Au", 197
class Doubled(int, enum.Enum):
    def __new__(cls, n):
        member = int.__new__(cls, 2 * n)
        member._value_ = n + 1
        return member
    ONE = 1
""",
    "pkg/__init__.py": "",
    "pkg/base.py": "N = 1",
    "pkg/lazy.py": "from . import base\nfrom .inner import M\ndef total(): return base.N + M",
    "pkg/inner.py": "M = 10",
}
SCRIPT = '''
import abc, collections, contextlib, dataclasses, enum, functools, os, pathlib, typing
import xml.etree.ElementTree
import cfg, pkg.base
from cfg import scaled
cfg.K, cfg.TABLE["a"], cfg.Settings.depth, pkg.base.N = 7, 2, 3, 4

class Colour(enum.Enum):
    RED = 1
    CRIMSON = 1
    def loud(self): return self.name + "!"
class Planet(enum.Enum):
    EARTH = (5, 6)
    def __init__(self, mass, radius): self.mass = mass
class Access(enum.IntFlag):
    R = 1
    W = 2
class Point(typing.NamedTuple):
    x: int
    y: int = 2
    def __repr__(self): return f"<{self.x} {self.y}>"
Pair = collections.namedtuple("Pair", "a b")
T = typing.TypeVar("T")
class Shape(abc.ABC, typing.Generic[T]):
    __slots__ = ()
    @abc.abstractmethod
    def area(self): ...
    def name(self): return "shape"
@dataclasses.dataclass(frozen=True, order=True)
class Box(Shape[int]):
    side: int | None
    tags: list[str] = dataclasses.field(default_factory=list, compare=False)
    unit: typing.ClassVar[str] = "m"
    __secret = 9
    def area(self): return self.side ** 2
    def name(self): return super().name() + str(self.__secret)
    @functools.cached_property
    def double(self): return 2 * self.side
    @classmethod
    def one(cls): return cls(1)
    @property
    def text(self): return f"{self.side}{self.unit}"
@dataclasses.dataclass
class Scaled:
    n: int
    by: dataclasses.InitVar[int] = 2
    def __post_init__(self, by): self.n *= by

@functools.lru_cache(None)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
def doubled(function):
    @functools.wraps(function)
    def wrapper(*args): return 2 * function(*args)
    return wrapper
@doubled
def three(key=lambda: 3, *, z=0):
    """Text
at the margin."""
    return key() + z
@contextlib.contextmanager
def five(): yield 5
def counter():
    n = 0
    def up():
        nonlocal n
        n += 1
    def down(k): return [k] + down(k - 1) if k else [n]
    return up, down
up, down = counter()
def lazily():
    from pkg import lazy
    import cfg as again
    return lazy.total(), again.K
def managed():
    with five() as n:
        return n
def changed():
    cfg.K = 8
    return scaled(1)
PLUGINS = {}
class Plugin:
    def __init_subclass__(cls, name=None): PLUGINS[name] = cls
class Named(type):
    def __new__(cls, title, bases, namespace, **options):
        PLUGINS[namespace["label"]] = title
        return super().__new__(cls, title, bases, namespace, **options)
class First(Plugin, name="first", metaclass=Named):
    label = "one"
class Sized(typing.Protocol):
    def size(self): ...
@dataclasses.dataclass(frozen=True, slots=True)
class Small(Sized):
    n: "int"
@functools.singledispatch
def describe(thing): return "any"
describe.register(Small, lambda thing: thing.n)
small, getenv = Small(4), os.environ.get
box, path, adders = Box(3), pathlib.PurePosixPath("a/b"), [lambda n, i=i: n + i for i in (1, 2)]
checks = [
    lambda: "é", lambda: 1, lambda: (lambda: 2)(), lambda: [
        add(1) for add in adders],
    lambda: (cfg.K, cfg.TABLE, cfg.Settings.depth, scaled(2), getattr(cfg, "TAB" + "le".upper())),
    lambda: (Colour.CRIMSON.loud(), Colour(1) is Colour.RED, Planet.EARTH.mass, Access(3).value),
    lambda: (repr(Point(1)), Point(1)._replace(y=5).y, Pair(1, b=2)._asdict()["b"]),
    lambda: (repr(box), box < Box(4), box.name(), box.double, Box.one().text, box.area()),
    lambda: (len({box, Box(3, ["x"])}), isinstance(box, Shape), Scaled(2).n, Scaled(2, 3).n),
    lambda: (fib(60), three(), three.__name__, up(), down(2), path.name),
    lambda: xml.etree.ElementTree.fromstring("<a/>").tag,
    lambda: (sorted(PLUGINS), PLUGINS["first"] is First, describe(small), describe(1)),
    lambda: getenv("PYTHONPATH") is not None and getenv.__self__ is os.environ,
    functools.partial(scaled, 3), box.area, lazily, managed, changed,
]
'''
SEND = """
from sshmr.job import pickling
from sshmr.job.options import Job
open("code", "wb").write(pickling.Code(checks, Job(), []).content)
"""
RECEIVE = """
import sys
from sshmr.worker.errors import Refusal
from sshmr.worker.unpickling import load_code
try:
    print([check() for check in load_code(sys.argv[1])])
except Refusal as refusal:
    print(refusal)
"""


@pytest.fixture
def run(tmp_path):
    """Runs Python in a folder that has the modules, and returns what it printed."""
    for name, source in MODULES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    (tmp_path / "host").mkdir()
    (tmp_path / "host/cloudpickle").symlink_to(os.path.dirname(__import__("cloudpickle").__file__))

    def run(source=None, host=None, how="script", **env):
        (tmp_path / "script.py").write_text(source or "")
        arguments = {"script": ["script.py"], "-c": ["-c", source], "stdin": []}[how]
        command = [host, "-Bc", RECEIVE, "../code"] if host else [sys.executable, *arguments]
        done = subprocess.run(
            command,
            cwd=tmp_path / ("host" if host else ""),
            env={**os.environ, "PYTHONPATH": str(REPOSITORY), **env},
            input=source,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("how", ["script", "-c"])
def test_code_gives_the_callers_results_under_any_python(run, how):
    expected = run(SCRIPT + SEND + "print([check() for check in checks])", how=how)
    assert ast.literal_eval(expected)[4] == (7, {"a": 2}, 3, 14, {"a": 2})
    for python in (sys.executable, *oldest_and_newest()):
        assert run(host=python) == expected


CLASSES = """
import abc, collections.abc, dataclasses, enum, inspect, numbers, typing
import numpy as np

from enums import Coordinate, Doubled, Metal

class Model(abc.ABC): pass
@Model.register
class Duck: pass
Model.register(range)
@collections.abc.Sequence.register
class Row: pass
numbers.Real.register(Row)

class Base: pass
class Left(Base): pass
class Right(Base): pass
class Deep(Left, Right): pass
class Shallow(Right): pass
class Last(Left): pass
def tree(kind): return [kind.__name__, *map(tree, kind.__subclasses__())]

class Unit: pass
@dataclasses.dataclass
class Parent:
    size: int
    limit: typing.ClassVar[int] = 3
@dataclasses.dataclass
class Child(Parent):
    unit: typing.Optional["Unit"] = None
class Options(typing.TypedDict, total=False):
    rate: float
def typed(n: int, unit: "Unit", *rest: typing.List[str]) -> typing.Optional[Child]: pass
def numeric(array: np.ndarray, n: int): pass

checks = [
    lambda: [(m.name, m.value, m.label, m[:]) for m in Coordinate] + [Coordinate.ALSO_X.name],
    lambda: ([(m.value, m.weight) for m in Metal], Metal(2) is Metal.GOLD),
    lambda: (Doubled.ONE + 0, Doubled.ONE.value, Doubled(2).name),
    lambda: (issubclass(Duck, Model), isinstance(range(0), Model), isinstance([], Model)),
    lambda: (isinstance(Row(), collections.abc.Sequence), isinstance(Row(), numbers.Number)),
    lambda: (Last.__name__, Shallow.__name__, tree(Base)),
    lambda: (list(Parent.__annotations__), list(Child.__annotations__), Options.__annotations__),
    lambda: typing.get_type_hints(Child)["unit"].__args__[0].__name__,
    lambda: typing.get_type_hints(typed)["unit"].__name__,
    lambda: typed.__annotations__["return"] == typing.Optional[Child],
    lambda: str(inspect.signature(numeric)).replace("'", ""),  # as text, where numpy is missing
]
"""


def test_classes_keep_what_python_knows_of_them(run):
    expected = run(CLASSES + SEND + "print([check() for check in checks])")
    for python in (sys.executable, *oldest_and_newest()):
        assert run(host=python) == expected
    show = "from sshmr.job import pickling\nprint(pickling.fingerprint(checks))"
    edits = [("", ""), ("Model.register(range)", ""), ("Deep", "Deeper"), ("n: int)", "n: str)")]
    assert len({run(CLASSES.replace(*edit) + show) for edit in edits}) == len(edits)


def test_what_only_a_hint_names_need_not_be_on_the_host(run):
    source = """
import pandas
class Table(pandas.DataFrame): pass
def count(table: Table = (), frame: pandas.DataFrame = ()) -> int: return len(table)
checks = [count]
"""
    run(source + SEND)
    assert run(host=oldest_and_newest()[0]) == "[0]\n"


def test_nothing_else_of_a_functions_lines_travels(run, tmp_path):
    source = """
first = "hunter2é"; checks = [lambda: "é", lambda: (1,
    2)]; last = "hunter2"
def three(): return 3  # hunter2
checks.append(three)
"""
    run(source + SEND)
    assert b"hunter2" not in (tmp_path / "code").read_bytes()
    assert run(host=oldest_and_newest()[0]) == "['é', (1, 2), 3]\n"


def test_a_generators_attributes_and_a_threads_values_travel(run):
    source = """
import random, threading
class Weighted(random.Random):
    def __init__(self, k=1):
        super().__init__(0)
        self.k = k
weighted, local = Weighted(5), threading.local()
local.k = 3
checks = [lambda: (weighted.k, local.k)]
"""
    run(source + SEND)
    assert run(host=oldest_and_newest()[0]) == "[(5, 3)]\n"


def test_a_notebook_cell_is_source(run):
    """As IPython does it: each statement is compiled alone, and the text is kept in linecache."""
    cell = "import math\nk = 3\nchecks = [lambda: math.floor(k / 2), lambda: math.ceil(k / 2)]\n"
    notebook = f"""
import ast, linecache
linecache.cache["<cell>"] = 0, None, {cell.splitlines(True)!r}, "<cell>"
for statement in ast.parse({cell!r}).body:
    exec(compile(ast.Module([statement], []), "<cell>", "exec"))
"""
    run(notebook + SEND)
    assert run(host=oldest_and_newest()[0]) == "[1, 2]\n"


@pytest.mark.parametrize(
    ("source", "how", "reason"),
    [
        ("checks = [lambda: 1]", "stdin", "its source was not found"),
        ("checks = [lambda: 1]\nopen(__file__, 'w').write('x = lambda: 2')", "script", "not found"),
        ("def f():\n match 1:\n  case 1: return 1\nchecks = [f]", "script", "invalid syntax"),
    ],
    ids=["no source", "edited", "new syntax"],
)
def test_what_another_python_cannot_compile_is_refused_there(run, source, how, reason):
    run(source + SEND, how=how)
    assert run(host=sys.executable) == "[1]\n"
    refusal = run(host=oldest_and_newest()[0])
    assert "cannot run under Python 3.8" in refusal
    assert reason in refusal


def test_a_value_that_cannot_travel_is_named(run):
    run("import cfg\nchecks = [lambda: cfg.DB.execute('select 1').fetchone()]" + SEND)
    assert run(host=sys.executable) == "[(1,)]\n"  # the host's own
    caught = """
import sshmr
from cfg import DB as connection
try: sshmr.map_reduce([1], lambda k, v: [(k, connection)])
except sshmr.UsageError as error: print(error.details["variable"])
"""
    assert run(caught) == "connection\n"
    caught = caught.replace("connection)", "Metal)").replace('details["variable"]', "message")
    assert "Metal has a __new__, so it must be in a module" in run(MODULES["enums.py"] + caught)


def test_a_fingerprint_follows_behaviour_alone(run):
    show = """
from sshmr.job import pickling
names = {"a", "b", "c", "d"}
print(pickling.fingerprint([checks, lambda name: name in names or name in {"x", "y", "z"}]))
"""
    first = run(SCRIPT + show, PYTHONHASHSEED="1")
    assert run("# Moved down.\nunused = 1\n" + SCRIPT + show, PYTHONHASHSEED="2") == first
    for old, new in (("= 7, 2", "= 6, 2"), ("** 2", "** 3"), ("y: int = 2", "y: int = 3")):
        assert run(SCRIPT.replace(old, new) + show) != first
