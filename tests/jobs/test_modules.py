"""The caller's own modules, on hosts that cannot see its files. The reference is a spawn pool."""

import ast
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.pythons import oldest_and_newest
from tests.support.tiers import require

SECRET = "hunter2"
PROJECT = {
    "pyproject.toml": "",
    "above/a.txt": "5",
    "work/data/a.txt": "5",
    "work/data/b.txt": "7",
    "work/other/c.txt": "30",
    "work/config.json": '{"rate": 3}',
    "work/fast.py": "",
    "work/weeks.py": "import calendar\ncalendar.setfirstweekday(6)",
    "work/plots.py": "import msgspec\nmsgspec.json.encode(1)",
    "work/late.py": "import cfg\ndef doubled(): return 2 * cfg.K",
    "work/shapes.py": "import cfg\nclass Box:\n def size(self): return cfg.SIZE",
    "work/statistics.py": "MINE = True",
    "work/cfg.py": """
import functools, os, random, sqlite3
from sshmr import ItemFailed, connect
K, SIZE, TABLE, PARAMS = 1, 1, {"a": 1}, {}
MISSING, FAST, SLOW = object(), object(), object()
MODE = FAST
DB = sqlite3.connect(":memory:")
LEVEL = os.environ.get("LEVEL")
RNG = random.Random(1)
random.seed(1)
class Settings:
    depth = 1
def __getattr__(name):
    if name == "zzz": return 26
    raise AttributeError(name)
@functools.lru_cache(None)
def is_missing(value=MISSING): return value is MISSING
def look_up(table=TABLE): return table["a"]
def param(): return PARAMS["p"]
def scaled(n): return K * n
def replaced(): return "old"
@functools.singledispatch
def describe(thing): return "any"
""",
    "work/files.py": """
import glob, json, os
from pathlib import Path
HERE = Path(__file__).parent
FOLDER, PATTERN = HERE / "data", os.path.join(os.path.dirname(__file__), "data", "*.txt")
SIZES = {path: 1 for path in glob.glob(PATTERN)}
def total(folder): return sum(int(path.read_text()) for path in folder.glob("*.txt"))
def totals():
    inline = Path(__file__).parent / "data", Path(__file__).parents[1] / "above"
    return [*map(total, (*inline, FOLDER)), sum(SIZES.get(p, 0) for p in glob.glob(PATTERN))]
def config():
    return json.loads((HERE / "config.json").read_text()) if (HERE / "config.json").exists() else {}
""",
    "work/kit/__init__.py": "",
    "work/kit/words.txt": "to be",
    "work/kit/plugins/__init__.py": "",
    "work/kit/plugins/a.py": "import cfg\nVALUE = 'a'",
    "work/kit/plugins/b.py": "VALUE = 'b'",
    "work/kit/loading.py": """
import importlib, importlib.resources, pkgutil
from . import plugins
def load():
    names = [module.name for module in pkgutil.iter_modules(plugins.__path__)]
    return [importlib.import_module(f"kit.plugins.{name}").VALUE for name in names]
def words(): return importlib.resources.read_text("kit", "words.txt")
""",
}
LIKE_A_POOL = """
import calendar, importlib.util, multiprocessing, os, random, sys, tempfile, threading, time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
os.environ.update(LEVEL="high", STYLE="bold", TZ="JST-9")
time.tzset()
import cfg, files, plots, shapes, statistics, weeks
from cfg import MISSING, PARAMS
from kit import loading

cfg.K, cfg.SIZE, cfg.TABLE["a"], cfg.Settings.depth, cfg.MODE = 7, 9, 2, 3, cfg.SLOW
cfg.replaced = lambda: "new"
cfg.describe.register(int, lambda n: "whole")
files.FOLDER = Path(__file__).parent / "other"
OWN_FOLDER = Path(__file__).parent / "data"
LOCAL = threading.local()
LOCAL.k = 3
class Weighted(random.Random):
    def __init__(self, k):
        super().__init__(0)
        self.k = k
WEIGHTED = Weighted(5)

def square(n): return cfg.scaled(n) ** 2
def pools():
    for method in ("fork", "spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            yield [*pool.map(square, [1]), *pool.map(cfg.scaled, [2])]
def observe(box):
    import late
    PARAMS["p"] = 4
    WEIGHTED.seed(1)
    with tempfile.TemporaryFile():
        pass
    return [
        (cfg.scaled(1), late.doubled(), box.size(), cfg.look_up(), cfg.Settings.depth, cfg.param()),
        (cfg.is_missing(), cfg.is_missing(MISSING), cfg.MODE is cfg.SLOW, cfg.MODE is cfg.FAST),
        (cfg.zzz, cfg.replaced(), cfg.describe(1), cfg.DB.execute("select 1").fetchone()),
        (importlib.util.find_spec("fast") is None, importlib.util.find_spec("slow") is None),
        (calendar.firstweekday(), statistics.MINE, loading.load(), loading.words()),
        (files.totals(), files.config(), files.total(OWN_FOLDER)),
        (cfg.LEVEL, os.environ.get("STYLE"), time.localtime(0).tm_hour),
        (LOCAL.k, WEIGHTED.k * WEIGHTED.random(), list(pools())),
    ]

if __name__ == "__main__":
    import sshmr
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(expected := pool.submit(observe, shapes.Box()).result())
    boxes = [shapes.Box(), shapes.Box()]
    for host in ("node1", "node2", "node3", None):
        with sshmr.connect(cluster=host and sys.argv[1], hosts=host, slots=1) as client:
            assert list(client.map(observe, boxes)) == [expected] * 2, host
            if host in ("node1", None):
                data = client.scatter(boxes[:1])
                assert client.map_reduce(data, lambda k, v: [(k, observe(v))]) == [(0, expected)]
    draws = sshmr.map_reduce(
        range(8), lambda *_: [(cfg.RNG.random(), 1), (random.random(), 1)], cluster=sys.argv[1]
    )
    assert len(dict(draws)) == 16
"""


def run(site, script, files=None, name="script.py"):
    """Returns what the script printed on stdout and on stderr."""
    for path, content in (files or {}).items():
        site.write(path, content)
    command = [sys.executable, "-B", site.write(name, script), str(site.inventory)]
    done = subprocess.run(command, cwd=site.folder, env=site.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def test_modules_behave_as_in_a_pool_under_any_python(apart):
    oldest, newest = oldest_and_newest()
    apart.configure({"node2": {"python": oldest}, "node3": {"python": newest}})
    apart.env["TMPDIR"] = "/tmp"  # a forkserver's socket needs a short path
    printed, _ = run(apart, LIKE_A_POOL, PROJECT, "work/script.py")
    expected = ast.literal_eval(printed)
    assert expected[0] == (7, 14, 9, 2, 3, 4)
    assert expected[5:7] == [([12, 5, 30, 2], {"rate": 3}, 12), ("high", "bold", 9)]
    assert apart.leftovers() == []


DYNAMIC = """
import sys, pandas, sshmr
RATE, EPOCHS, LIMIT, API_TOKEN = 1, 3, 1, "hunter2"
def clean_a(text): return 2 * text
def main():
    with sshmr.connect(slots=1) as client:
        for function in FUNCTIONS:
            assert list(client.map(function, ["a"], checkpoint="kept")) == [function("a")]
        print(*client.map(lambda _: "API_" + _ in globals(), ["TOKEN"]))
FUNCTIONS = [
    lambda x: globals().get("clean_" + x, str)(x),
    lambda x: {k: v for k, v in globals().items() if k in ("RATE", "EPOCHS")},
    lambda x: eval("RATE + EPOCHS"),
    lambda x: getattr(sys.modules[__name__], "RATE", None),
    lambda x: len(pandas.DataFrame({"a": [1, 2, 3]}).query("a > @LIMIT")),
]
main()
"""


def test_a_scripts_globals_are_found_by_computed_names(local):
    for script in (DYNAMIC, DYNAMIC.replace("1, 3, 1,", "2, 3, 2,").replace("2 *", "3 *")):
        assert run(local, script) == ("False\n", "")


SECRETS = {
    ".env": f"DB_PASSWORD={SECRET}",
    "prod.env": f"DB_PASSWORD={SECRET}",
    "data/credentials.json": SECRET,
    "data/id_rsa": SECRET,
    "kit/__init__.py": "import os\ndef upload(): os.environ['DB_PASSWORD']\ndef one(): return 1",
    "kit/.hidden/token": SECRET,
    "kit/tool.py": f"# /// script\n# dependencies = ['a @ http://b:{SECRET}@c/a.whl']\n# ///\n"
    f"PACKAGES = ['corp @ http://bob:{SECRET}@c/corp.whl']",
    "accounts.py": f"LOGIN = {SECRET!r}",
    "files.py": "import os\nHERE = os.path.dirname(__file__)",
}
LEAKS = f"""
import os, subprocess, sys, sshmr
import accounts, kit
os.environ["DB_PASSWORD"] = os.environ["UNUSED"] = {SECRET!r}
def search(_):
    folders = os.path.normpath(os.environ["TMPDIR"] + "/../../../..")
    found = subprocess.getoutput(f"grep -ral 'hunter[2]' {{folders}}; env | grep 'hunter[2]'")
    return kit.one(), found
print(*sshmr.map(lambda n: search(n), [{SECRET!r}[0]], cluster=sys.argv[1]))
os.remove("accounts.py")
import files
def search_beside(n): return search(n), sorted({{*os.listdir(files.HERE)}} - {{'__pycache__'}})
print(*sshmr.map(search_beside, [0], cluster=sys.argv[1]))
print(*sshmr.map(lambda _: os.getenv("DB_PASSWORD"), [0], cluster=sys.argv[1]))
"""


def test_no_secret_travels_that_the_code_does_not_ask_for(make_apart):
    printed, _ = run(make_apart(1), LEAKS, SECRETS)
    assert printed.split("\n") == ["(1, '')", "((1, ''), ['data', 'files.py', 'kit'])", SECRET, ""]


REFUSALS = """
import os, sys, sshmr, files
def outcome(function, **options):
    try:
        return list(sshmr.map(function, [0], **options))
    except sshmr.SshmrError as error:
        return str(error).replace("\\n", " ")
def write(_): return (files.HERE / "small").write_text("s")
def read(_): return (files.HERE / "SMALL".lower()).read_text()
print(outcome(write, cluster=sys.argv[1]))
print(outcome(write))
open("out", "w").truncate(300 << 20)
print(outcome(read, cluster=sys.argv[1]))
print(outcome(read, cluster=sys.argv[1], file="small"), outcome(read))
results = sshmr.map(read, [0])
open("files.py", "a").write("# edited")
try: next(results)
except sshmr.UsageError as error: print(error.message)
"""


def test_what_a_copy_cannot_do_is_refused(make_apart):
    files = {"files.py": "import pathlib\nHERE = pathlib.Path(__file__).parent\n", "small": "s"}
    written, local, large, named, edited = run(make_apart(1), REFUSALS, files)[0].splitlines()
    assert "has only a copy of" in written and local == "[1]"
    assert "256 MiB" in large and "file=" in large and named == "['s'] ['s']"
    assert "files.py has changed since the job began" in edited


KEPT = """
import glob, importlib, os, sys, sshmr, kit
def look(_): return kit.VERSION, kit.version(), os.stat(kit.__file__).st_ino
with sshmr.connect(cluster=sys.argv[1]) as client:
    [first], [second] = client.map(look, [0]), client.map(look, [0])
    assert first == second == client.map_reduce([0], lambda k, v: [(k, look(v))])[0][1]
    for version in range(2, 9):
        open("kit/__init__.py", "w").write(f"VERSION = {version}\\ndef version(): return {version}")
        importlib.reload(kit)
        assert next(client.map(look, [0]))[:2] == (version, version)
    print(*client.map(lambda _: len(glob.glob(os.getenv("PWD") + "/../../../../*/project")), [0]))
"""


def test_a_clients_hosts_get_each_version_of_the_files_once_and_keep_few(make_apart):
    site = make_apart(1)
    printed, _ = run(site, KEPT, {"kit/__init__.py": "VERSION = 1\ndef version(): return 1"})
    assert printed == "5\n"  # with the last job's own, which has no files
    assert site.leftovers() == []


EXTENSION = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_fast", NULL, -1};
PyMODINIT_FUNC PyInit__fast(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "ANSWER", 42);
    return module;
}
"""
EDITABLE = {
    "repo/src/lab/__init__.py": """
import importlib.metadata, pkgutil
VERSION = importlib.metadata.version("lab")
try:
    from . import _fast
except ImportError:
    _fast = None
def facts(_): return VERSION, _fast and _fast.ANSWER, pkgutil.get_data("lab", "table.txt")
""",
    "repo/src/lab/table.txt": "rows",
    "site-packages/lab.pth": "../repo/src",
    "site-packages/lab-1.5.dist-info/METADATA": "Name: lab\nVersion: 1.5",
    "site-packages/lab-1.5.dist-info/direct_url.json": '{"dir_info": {"editable": true}}',
}
USES_EDITABLE = """
import site, sys, sshmr
site.addsitedir("site-packages")
import lab
with sshmr.connect(cluster=sys.argv[1], hosts="node1") as client:
    for _ in range(2):
        print(*client.map(lab.facts, [0]))
try:
    list(sshmr.map(lab.facts, [0], cluster=sys.argv[1], hosts="node2"))
except sshmr.UsageError as error:
    print(error.message)
"""


def test_an_editable_package_with_data_and_an_extension(make_apart):
    require("compiler", shutil.which("cc"), "install a C compiler")
    site = make_apart(2)
    site.configure({"node2": {"python": oldest_and_newest()[0]}})
    library = site.write("repo/src/lab/_fast" + sysconfig.get_config_var("EXT_SUFFIX"), "")
    build = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o", library]
    subprocess.run([*build, site.write("fast.c", EXTENSION)], check=True)
    *results, refusal = run(site, USES_EDITABLE, EDITABLE, "jobs/script.py")[0].splitlines()
    assert results == ["('1.5', 42, b'rows')"] * 2
    assert "lab._fast is compiled for another Python" in refusal


CHECKPOINTED = """
import importlib, os, sys, sshmr, kit
def look(_):
    try:
        import local_settings as settings
    except ImportError:
        settings = None
    return (settings and settings.K, kit.value(), kit.plugins(), os.getenv("MODE")), os.urandom(8)
os.environ["MODE"] = open("mode").read()
print(*sshmr.map(look, [0], cluster=sys.argv[1], checkpoint="kept"))
"""
KIT = """import pkgutil
def value(): return 1
def plugins(): return [module.name for module in pkgutil.iter_modules(__path__)]
"""


def test_a_checkpoint_follows_the_files_that_were_sent(make_apart):
    site = make_apart(1)

    def sweep(files):
        return ast.literal_eval(run(site, CHECKPOINTED, files)[0])

    first = sweep({"kit/__init__.py": KIT, "mode": "a"})
    assert first[0] == (None, 1, [], "a")
    assert sweep({"unrelated.py": "", "kit/__init__.py": KIT}) == first
    assert sweep({"local_settings.py": "K = 7"})[0] == (7, 1, [], "a")
    assert sweep({"kit/__init__.py": KIT.replace("1", "2")})[0] == (7, 2, [], "a")
    assert sweep({"kit/new.py": ""})[0] == (7, 2, ["new"], "a")
    assert sweep({"mode": "b"})[0] == (7, 2, ["new"], "b")


DRAWS = """
import random, sshmr
rng = random.Random({seed})
def draw(_): return rng.random()
with sshmr.connect(slots=1) as client:
    print([next(client.map(draw, [0], checkpoint=kept)) for kept in (None, None, "a", "b", "a")])
"""


@pytest.mark.parametrize("seed", [1, None])
def test_each_call_draws_anew_and_a_seeded_program_repeats(local, seed):
    printed, warned = run(local, DRAWS.format(seed=seed))
    draws = ast.literal_eval(printed)
    assert (len(set(draws)), warned) == (5, "")
    again, warned = run(local, DRAWS.format(seed=seed))
    assert (again == printed, warned.count("a fixed seed")) == ((True, 0) if seed else (False, 2))


AS_IT_IS_NOW = """
import importlib, pathlib, sys, sshmr, plain
from kit import a
a.K = 7
def by_name(name): return importlib.import_module(f"kit.{name}").scaled(1)
def numbered(n): return pathlib.Path(f"data/s{n}.txt").read_text()
def listed(_): return sorted(path.read_text() for path in pathlib.Path("data").iterdir())
with sshmr.connect(cluster=sys.argv[1]) as client:
    print(*client.map(by_name, "a"), *client.map(numbered, [1]))
    with client.executor() as pool:
        for name, text in ("s1", "x"), ("s1", "y"), ("s2", "z"):
            pathlib.Path(f"data/{name}.txt").write_text(text)
            print(*pool.submit(listed, 0).result())
        pathlib.Path("data/s2.txt").unlink()
        print(*pool.map(listed, [0, 1]))
    pathlib.Path("plain.py").write_text("# moved down\\ndef one(_): return 1")
    print(*client.map(plain.one, [0]))
    pathlib.Path("plain.py").write_text("def one(_): return 2")
    try: client.map(plain.one, [0])
    except sshmr.UsageError as error: print(error.message.rpartition("/")[2])
"""


def test_a_call_sees_modules_and_files_as_they_are_now(make_apart):
    files = {
        "kit/__init__.py": "",
        "kit/a.py": "K = 1\ndef scaled(n): return K * n",
        "plain.py": "def one(_): return 1",
        "data/s1.txt": "first",
    }
    assert run(make_apart(1), AS_IT_IS_NOW, files)[0].splitlines() == [
        *("7 first", "x", "y", "y z", "['y'] ['y']", "1"),
        "plain.py has been edited since it was imported",
    ]
