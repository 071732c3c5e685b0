"""A task has the caller's arguments and variables, and its subprocesses have the caller's files."""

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
