"""A task has the caller's arguments and variables, and its subprocesses have the caller's files."""

import sys

import pytest

from tests.jobs.test_modules import run

FILES = {
    "model.py": "import sys\nWORDS = len(sys.argv)",
    "data/a.txt": "a\na\n",
    "data/b c.txt": "a\n",
    "logs/x.log": "1\n",
    "sim.sh": "echo $STEPS $(cat sim.ini)",
    "sim.ini": "k",
    "out.txt": "old",
}
LIKE_A_LOOP = """
import argparse, datetime, os, subprocess, sys, warnings, model, sshmr
from subprocess import getoutput
warnings.simplefilter("error")
os.environ["STEPS"] = "7"
def parsed():
    (parser := argparse.ArgumentParser()).add_argument("inventory")
    return parser.parse_args().inventory
CASES = [
    lambda: (parsed(), model.WORDS),
    lambda: getoutput("cat data/a*.txt | wc -l"),
    lambda: subprocess.run(["grep", "-c", "a", "data/b c.txt"], stdout=-1).stdout,
    lambda: subprocess.run("cat * | wc -l", shell=True, cwd="logs", stdout=-1).stdout,
    lambda: (getoutput("sh sim.sh"), os.system("test -s sim.ini")),
    lambda: sorted(name for name in os.environ if name.startswith("SIM_")),
    lambda: [os.getenv(name.upper()) for name in ("lr", "absent", "rate")],
    lambda: datetime.datetime.fromtimestamp(0).hour,
]
def overwrite(_): return getoutput("echo new > out.txt; cat out.txt")
for cluster in (sys.argv[1], None):
    with sshmr.connect(cluster=cluster, slots=1) as client:
        for case in CASES:
            assert (found := list(client.map(lambda _: case(), [0]))) == [case()], found
        try:
            list(client.map(overwrite, [0]))
        except UserWarning as warning:
            print("'out.txt' were discarded" in str(warning), open("out.txt").read())
        [seen] = client.map(lambda _: getoutput("cat secret.key"), [0], errors="return")
        print("did not travel" in str(seen) if cluster else seen)
"""


def test_arguments_variables_and_subprocesses_are_as_in_a_loop(make_apart):
    site = make_apart(1)
    site.env |= {"SIM_K": "5", "LR": "0.5", "TZ": "JST-9"}
    printed = run(site, LIKE_A_LOOP, FILES | {"secret.key": "s"})[0]
    assert printed.splitlines() == ["True old", "True", "True old", "s"]


CHECKPOINT = """
import importlib.util, subprocess, sys, sshmr
def from_path(path):
    spec = importlib.util.spec_from_file_location("plugin", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.K
READERS = {
    "exp/a.py": from_path,
    "a.txt": lambda path: open(path).read()[-1],
    "sim.sh": lambda path: subprocess.getoutput(f"sh {path}"),
}
def read(path): return int(READERS[path](path))
with sshmr.connect(cluster=CLUSTER, slots=1) as client:
    for path in READERS:
        for version in (1, 2):
            open(path, "w").write(f"{'echo ' if path == 'sim.sh' else 'K='}{version}")
            print(*client.map(read, [path], checkpoint="kept"))
"""


@pytest.mark.parametrize("cluster", ["None", "sys.argv[1]"])
def test_a_checkpoint_follows_the_files_that_tasks_read(make_apart, cluster):
    script = CHECKPOINT.replace("CLUSTER", cluster)
    assert run(make_apart(1), script, {"exp/a.py": ""})[0].split() == ["1", "2"] * 3


def test_a_command_has_its_files_path_and_never_misses_an_export(make_site):
    site = make_site(1)
    site.env["CUT"] = "10"
    site.write("ref/ids.txt", "g1\n")
    site.write("cut.sh", "echo ${CUT:-1}")
    options = "--upload", "ref/ids.txt", "-n", "0", "--file", "ref/ids.txt", "--mapper"
    for command in (["echo $CUT"], ["sh cut.sh", "--file", "cut.sh"]):
        assert '--env CUT="$CUT"' in site.run(*options, *command, status=2).stderr
    command = "echo $CUT $(cat ref/ids.txt ids.txt)"
    assert site.run(*options, command, "--env", "CUT=7").lines == ["7 g1 g1"]


STATE = """
import contextvars, functools, random
LEVEL = contextvars.ContextVar("level", default=1)
def level(get=LEVEL.get): return get()
@functools.lru_cache(typed=True)
def config(name="a", *, deep=False): return {"k": 1}
@functools.cache
def login(): return {"password": "hunter"}
@functools.cache
def cached(): return random.random()
DATA, TABLE, PLAIN = None, {}, None
def unset():
    global DATA
    if DATA is None: DATA = [random.gauss(0, 1) for _ in range(3)]
    return DATA
def keyed():
    if 1 not in TABLE: TABLE[1] = random.random()
    return TABLE[1]
class Model:
    weights = None
    def get(self):
        if self.weights is None: self.weights = random.random()
        return self.weights
def noisy():
    global PLAIN
    if PLAIN is None: PLAIN = 5
    return PLAIN + random.random()
"""
KEPT_STATE = """
import functools, random, sshmr, state
from state import LEVEL, config
random.seed(0)
LEVEL.set(5)
config()["k"], config("b", deep=True)["k"], config("c")["k"] = 2, 3, 4
state.login()["password"] += "2"
def closed(n): return functools.cache(lambda k: [n])
(mine := closed(1))(7).append(2)
def look(_):
    return config(), config("b", deep=True), config("c"), state.level(), LEVEL.get(), mine(7)
with sshmr.connect(slots=1) as client:
    assert list(client.map(look, [0])) == [look(0)]
    assert next(client.map(lambda _: state.login(), [0])) == {"password": "hunter"}
    for build in (state.cached, state.unset, state.keyed, state.Model().get):
        try: client.map(lambda _: build(), [0])
        except sshmr.UsageError as error: print(error.message.split()[0])
        assert [build()] * 2 == list(client.map(lambda _: build(), [0, 1]))
    assert len(set(client.map(lambda _: state.noisy(), [0, 1]))) == 2
"""


def test_cached_values_travel_and_lazy_random_data_is_refused(local):
    printed = run(local, KEPT_STATE, {"state.py": STATE})[0]
    assert printed.split() == ["cached", "unset", "keyed", "get"]


REPLICATES = """
import random, sshmr
with sshmr.connect(slots=1) as client:
    for _ in range(3): print(*client.map(lambda _: random.random(), [0, 1], checkpoint="kept"))
"""


def test_replicates_differ_and_each_continues_from_the_checkpoint(local):
    first = run(local, REPLICATES)[0]
    assert len(set(first.split())) == 6
    assert run(local, REPLICATES)[0] == first


PLACES = """
import os, pickle, subprocess, sys, joblib, model, sshmr
from pathlib import Path
from subprocess import getoutput
os.chdir("work")
os.symlink("r7", "runs/latest")
os.chmod("bin/sum", 0o755)
os.environ["PATH"] = os.path.abspath("bin") + ":" + os.environ["PATH"]
Path("m.pkl").write_bytes(pickle.dumps(model.Model()))
def scratch():
    Path("new").write_text("n")
    before = os.getcwd()
    os.chdir("/")
    os.chdir(before)
    text = open(os.path.abspath("new")).read()
    os.remove("new")
    return text
def children():
    found = joblib.Parallel(2)(joblib.delayed(os.path.exists)(p) for p in ["data/a.txt"])
    joblib.externals.loky.get_reusable_executor().shutdown()
    return found
def matching(folder):
    link = Path("runs/latest")
    return [
        (os.getcwd(), os.path.abspath("data/a.txt"), str(Path.cwd()), os.listdir(folder)),
        (str(link.resolve()), link.is_symlink(), (link.resolve() / "m").read_text()),
        (subprocess.check_output(["sum"]), getoutput("cat ../up.txt"), scratch(), children()),
    ]
REFUSED = {
    "no repository": lambda _: getoutput("git branch --show-current"),
    "list the task's folder": lambda _: getoutput("find . -name '*.txt'"),
    "variable RUN_NAME": lambda _: os.path.expandvars(open("conf.txt").read()),
    "variable LR": lambda _: [os.environ.get(k.upper(), d) for k, d in dict(lr=1).items()],
    "import model": lambda _: pickle.load(open("m.pkl", "rb")),
}
for cluster in (None, sys.argv[1]):
    with sshmr.connect(cluster=cluster, slots=1) as client:
        assert (found := list(client.map(matching, ["logs"]))) == [matching("logs")], found
        for cause, case in REFUSED.items() if cluster else ():
            [failed] = client.map(case, [0], errors="return")
            assert cause in str(failed), (cause, failed)
"""


def test_the_current_folder_links_and_programs_are_the_callers_or_refused(make_apart):
    site = make_apart(1, {"python": sys.executable})
    site.env |= {"RUN_NAME": "a", "LR": "0.5", "TMPDIR": str(site.root)}
    files = dict.fromkeys(["work/runs/r7/m", "work/data/a.txt", "work/logs/x", "up.txt"], "1")
    files |= {"work/bin/sum": "#!/bin/sh\necho mine", "work/conf.txt": "$RUN_NAME"}
    run(site, PLACES, files | {"model.py": "class Model: pass", "pyproject.toml": ""})
