"""A function finds the caller's files, variables and seeds as in a loop, or its call is refused."""

import ast
import sys

from tests.jobs.test_modules import run
from tests.support.pythons import oldest_and_newest

FILES = {
    ".git/HEAD": "",
    "model.py": "def double(n): return 2 * n",
    "above/a.txt": "9",
    "work/params.json": "5",
    "work/data/s1/a.txt": "1",
    "work/data/s1/b.txt": "2",
    "work/data/s2/c.txt": "4",
    "work/items/d.txt": "8",
    "work/by env/e.txt": "16",
    "work/build/kept": "",
}
LIKE_A_LOOP = """
import glob, os, shutil, sqlite3, subprocess, sys, tarfile, sshmr
from pathlib import Path
sys.path.append("..")
from model import double
HERE = Path(__file__).parent
DATA, UP, DB = HERE / "data", os.path.join(HERE, "..", "above"), str(HERE / "x.db")
SKIP = {DATA / "s1/a.txt"}
os.environ["WHERE"] = os.path.abspath("by env")
os.utime("params.json", (1, 1e9))
db = sqlite3.connect(DB)
db.executescript("pragma journal_mode=wal; create table t(a); insert into t values (1), (2)")

def total(paths): return sum(int(Path(path).read_text()) for path in paths)
def scratch():
    if not os.path.exists("build"): os.mkdir("build")
    Path("build/new").write_text("x")
    listed = sorted(os.listdir("build"))
    os.remove("build/new")
    return listed
CASES = [
    lambda: os.path.exists("params.json") and open(file="params.json").read(),
    lambda: (os.path.exists("absent.json"), (DATA / "absent").is_file(), glob.glob("absent/*")),
    lambda: sorted(glob.glob(f"data/{'s1'}/*.txt")),
    lambda: sorted(map(str, Path("data").rglob("*.txt"))),
    lambda: sorted((top, sorted(names)) for top, _, names in os.walk(DATA)),
    lambda: sorted((e.path, e.is_dir()) for e in os.scandir(b"data")),
    lambda: (total(glob.glob(UP + "/*")), total(glob.glob("../above/*"))),
    lambda: total((Path.cwd().parent / "above").iterdir()),
    lambda: total(Path(os.environ["WHERE"]).iterdir()),
    lambda: sorted(str(p.resolve()) for p in DATA.glob("*/*") if p not in SKIP),
    lambda: os.path.getmtime("params.json"),
    lambda: [sqlite3.connect(db).execute("select sum(a) from t").fetchone() for db in (DB, "x.db")],
    lambda: subprocess.check_output(["cat", DATA / "s2/c.txt"]),
    lambda: subprocess.getoutput(f"cat {DATA}/s1/a.txt"),
    lambda: len(os.listdir(shutil.copytree(DATA, __import__("tempfile").mkdtemp() + "/c"))),
    lambda: (double(2), os.getenv("N_STEPS")),
    scratch,
]
def observe(path): return str(path), int(path.read_text()), [case() for case in CASES]
def tidy(_): shutil.rmtree("build", ignore_errors=True)
def items(): return (HERE / "ITEMS".lower()).iterdir()

expected = list(map(observe, items()))
for host in ("node1", "node2", "node3", None):
    with sshmr.connect(cluster=host and sys.argv[1], hosts=host, slots=1) as client:
        [(_, *reduced)] = client.map_reduce(items(), lambda k, v: [(k, observe(v))])
        for found in (client.map(observe, items()), reduced):
            assert (found := list(found)) == expected, (host, found)
        list(client.map(tidy, [0]))
assert os.listdir("build") == ["kept"]
print(expected[0][2])
"""


def test_paths_lead_to_the_callers_files_and_keep_their_values(apart):
    oldest, newest = oldest_and_newest()
    apart.configure({"node2": {"python": oldest}, "node3": {"python": newest}})
    apart.env |= {"N_STEPS": "1000", "TMPDIR": str(apart.root)}
    script = "import os; os.chdir(os.path.dirname(__file__))" + LIKE_A_LOOP
    seen = ast.literal_eval(run(apart, script, FILES, "work/script.py")[0])
    assert (seen[0], seen[6:9], seen[11]) == ("5", [(9, 9), 9, 16], [(3,), (3,)])
    assert apart.leftovers() == []


MISSES = """
import glob, os, sys, pyarrow.csv, polars, sshmr
from pathlib import Path
ONE, STEM = Path("pairs/a.txt").resolve(), os.path.abspath("runs/r2")
def computed(word): return word.lower()
def swallowed():
    try: return open(computed("LIMIT")).read()
    except Exception: return "default"
CASES = [
    (lambda: ONE.with_suffix(".mask").exists(), "pairs/a.mask"),
    (lambda: len(list(ONE.parent.iterdir())), "pairs"),
    (lambda: len(glob.glob(STEM[:-1] + "1_*")), "runs"),
    (lambda: len(glob.glob(computed("RUNS/*"))), "runs"),
    (lambda: os.path.isfile(".env"), ".env"),
    (lambda: glob.glob("*.tsv"), None),
    (swallowed, "limit"),
]
with sshmr.connect(cluster=sys.argv[1], slots=1) as client:
    for case, missed in CASES:
        [failed] = client.map(lambda _: case(), [0], errors="return")
        assert os.path.abspath(missed or "") in str(failed), (missed, failed)
        assert "file=" in str(failed)
        assert list(client.map(lambda _: case(), [0], file=missed or "t.tsv")) == [case()], missed
    try:
        client.map_reduce([0], lambda k, v: [(k, swallowed())])
    except sshmr.SshmrError as error:
        print("limit, which did not travel" in str(error))

    def read(path): return pyarrow.csv.read_csv(path).num_rows, len(polars.read_csv(path))
    print(*client.map(read, [os.path.abspath("t.tsv")]))

    def variables(_): return [os.getenv(n) for n in ["HOSTNAME"]], os.getenv("API_KEY_2")
    def hashed(_): return hash("a")
    for function, env in (variables, {}), (variables, {"API_KEY_2": "k"}), (hashed, {}):
        try:
            print(*client.map(function, [0], env=env))
        except sshmr.UsageError as error:
            print(error.message)
"""


def test_a_miss_is_refused_with_advice_that_works(make_apart):
    site = make_apart(1, {"python": sys.executable})
    site.env |= {"HOSTNAME": "laptop", "API_KEY_2": "hunter2", "PYTHONHASHSEED": "42"}
    files = dict.fromkeys(["pairs/a.txt", "pairs/a.mask", "runs/r1_a", ".env", "limit"], "7")
    printed = run(site, MISSES, files | {"t.tsv": "a\n1\n"})[0].splitlines()
    assert printed[:2] == ["True", "(1, 1)"]
    assert "API_KEY_2" in printed[2] and printed[3] == "([None], 'k')"
    assert "PYTHONHASHSEED=0, not 42" in printed[4]


SEEDED = """
import random, sys, numpy as np, sshmr
def set_seed(n): random.seed(n)
def draw(_): return random.random(), float(np.random.rand())
def main():
    {seeding}
    with sshmr.connect(slots=2) as client:
        print([list(client.map(draw, range(9), checkpoint=kept)) for kept in (None, "kept")])
main()
"""


def test_seeded_global_generators_repeat_and_key_the_checkpoint(local):
    def draws(seeding):
        plain, kept = ast.literal_eval(run(local, SEEDED.format(seeding=seeding))[0])
        assert len({number for pair in plain + kept for number in pair}) == 36
        return plain, kept

    first = draws("random.seed(1); np.random.seed(1)")
    assert draws("set_seed(1); np.random.seed(1)") == first
    other = draws("random.seed(1); np.random.seed(2)")
    assert other[0][0][0] == first[0][0][0] and other[1][0][1] != first[1][0][1]
    unseeded, again = draws("pass"), draws("pass")
    assert unseeded[0] != again[0] and unseeded[1] == again[1] != first[1]
