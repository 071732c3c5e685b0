"""A function gives what it gives in a process pool or a loop, however its items are batched."""

import copy
import dataclasses
import functools
import pickle
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sshmr

COUNT = 400  # so that batches have many items


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        with sshmr.connect(slots=2) as client:
            yield client


def both_ways(client, function, make_items):
    """The results of `map`, which must also be those of `map_reduce`."""
    results = list(client.map(function, make_items()))
    pairs = client.map_reduce(make_items(), lambda position, item: [(position, function(item))])
    assert [result for _, result in pairs] == results
    return results


@dataclasses.dataclass
class Trial:
    log: list


class Box:
    def __init__(self, log):
        self.log = log


def closure_over(log):
    return lambda: log


def in_array(log):
    (array := np.empty(1, object))[0] = log
    return array


HOLDERS = {
    "itself": (lambda log: log, lambda item: item),
    "tuple": (lambda log: (1, log), lambda item: item[1]),
    "nested": (lambda log: {"a": [{"b": log}]}, lambda item: item["a"][0]["b"]),
    "dataclass": (Trial, lambda item: item.log),
    "object": (Box, lambda item: item.log),
    "partial": (lambda log: functools.partial(len, log), lambda item: item.args[0]),
    "closure": (closure_over, lambda item: item()),
    "array of objects": (in_array, lambda item: item[0]),
}


@pytest.mark.parametrize(("hold", "find"), HOLDERS.values(), ids=HOLDERS)
def test_each_item_has_a_copy_of_its_own(client, hold, find):
    def grow(item):
        find(item).append(1)
        return len(find(item))

    shared = []
    assert both_ways(client, grow, lambda: [hold(shared) for _ in range(COUNT)]) == [1] * COUNT


def test_items_share_no_array_and_keep_what_they_share_within(client):
    def bump(item):
        item[0][:] += 1
        return float(item[1].sum())

    for size in (3, 20_000):
        array = np.zeros(size)
        assert both_ways(client, bump, lambda: [(array, array)] * COUNT) == [size] * COUNT  # noqa: B023


@pytest.mark.parametrize(("hold", "find"), HOLDERS.values(), ids=HOLDERS)
def test_each_item_is_as_it_was_when_it_was_yielded(client, hold, find):
    def refilling():
        item = hold(log := [])
        for n in range(COUNT):
            log[:] = [n]
            yield item

    assert both_ways(client, lambda item: find(item)[0], refilling) == list(range(COUNT))
    for item, result in client.map(lambda item: find(item)[0], refilling(), ordered=False):
        assert find(item) == [result]


def test_a_generators_large_items_and_recursive_closures(client):
    def countdown(start):
        def down(n=start):
            return [n, *down(n - 1)] if n else []

        return down

    assert both_ways(client, lambda f: f(), lambda: map(countdown, [1, 2])) == [[1], [2, 1]]
    arrays = (np.full(20_000, n) for n in (2, 0))
    half, failed = client.map(lambda array: 1 / int(array[0]), arrays, errors="return")
    assert (half, failed.item.tolist()) == (0.5, [0] * 20_000)


def test_a_refilled_item_is_named_and_stored_as_it_was(client, tmp_path):
    def refilling(numbers):
        setting = {"grid": np.zeros(1, int)}
        for setting["grid"][0] in numbers:
            yield setting

    def invert(setting):
        return 1 / setting["grid"].item()

    failed, half = client.map(invert, refilling([0, 2]), errors="return", checkpoint=tmp_path)
    assert (failed.item["grid"][0], half) == (0, 0.5)
    assert list(client.map(invert, refilling([4, 2]), checkpoint=tmp_path)) == [0.25, 0.5]
    boxes = [Box(n) for n in range(3)]
    by_box = dict(client.map(lambda box: box.log, (box for box in boxes), ordered=False))
    assert [by_box[box] for box in boxes] == [0, 1, 2]


GENERATORS = {
    "Random": lambda: random.Random(0),
    "Generator": lambda: np.random.default_rng(0),
    "RandomState": lambda: np.random.RandomState(0),
}


def normal(rng):
    return rng.gauss(0, 1) if isinstance(rng, random.Random) else float(rng.normal())


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_random_numbers_follow_the_item_and_never_repeat(client, tmp_path, make):
    def draws(seeds, order=list, **options):
        rng, grid = make(), order([(drift, seed) for drift in (0, 1) for seed in range(seeds)])
        return dict(zip(grid, client.map(lambda _: normal(rng), grid, **options), strict=True))

    first, grown = draws(50, checkpoint=tmp_path), draws(100, checkpoint=tmp_path)
    assert len(set(grown.values())) == 200
    assert first.items() <= grown.items()
    assert draws(100, lambda grid: grid[::-1], slots=1) == grown
    rng = make()
    assert len(set(client.map(lambda _: normal(rng), [0] * 100))) == 100


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_generator_that_is_only_copied_has_the_callers_state(client, make):
    normal(rng := make())  # which leaves half of a pair behind

    def copies(_):
        return normal(copy.deepcopy(rng)), normal(pickle.loads(pickle.dumps(rng)))

    for _ in range(2):
        assert both_ways(client, copies, lambda: range(20)) == [copies(0)] * 20
    assert len(set(client.map(lambda n: normal(rng) and copies(n), range(20)))) == 20
    with pytest.raises(sshmr.ItemFailed, match=r"copies a captured random generator and then dr"):
        list(client.map(lambda n: (copies(n), normal(rng)), range(2)))
    with pytest.raises(sshmr.JobFailed, match="random_state=0"):
        client.map_reduce(range(2), lambda n, _: [(copies(n), normal(rng))])


def test_other_uses_of_a_generators_state(client):
    rng = np.random.default_rng(0)

    def jump(n):
        return np.random.Generator(rng.bit_generator.jumped(n)).random()

    assert list(client.map(jump, range(1, 9))) == list(map(jump, range(1, 9)))
    spawned = client.map(lambda _: copy.deepcopy(rng) and rng.spawn(1)[0].random(), range(20))
    assert len(set(spawned)) == 20


def test_scikit_learn_gives_the_scores_of_a_loop(client):
    from sklearn.base import clone
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import KFold

    x = np.random.default_rng(0).random((40, 3))
    forest = RandomForestClassifier(2, random_state=np.random.RandomState(0))

    def score(depth):
        model = clone(forest).set_params(max_depth=depth).fit(x, x[:, 0] > x[:, 1])
        return model.feature_importances_.tolist()

    assert list(client.map(score, [1, 2, 3])) == list(map(score, [1, 2, 3]))
    folds = KFold(2, shuffle=True, random_state=np.random.RandomState(0))

    def split(folds):
        return next(folds.split(x))[0].tolist()

    copies = [copy.copy(folds) for _ in range(30)]
    assert list(client.map(split, copies)) == [split(copy.deepcopy(folds))] * 30


def test_a_table_is_its_rows(client):
    columns = {"a": [1, 2, 3], "b": ["x", "y", "z"]}
    rows = pd.DataFrame(columns).to_dict("records")
    for make in (pl.DataFrame, pa.table, pa.record_batch):
        assert both_ways(client, lambda row: row, functools.partial(make, columns)) == rows
    assert [row for _, row in client.map_reduce(client.scatter(pl.DataFrame(columns)))] == rows
    for table in (pl.LazyFrame(columns), pa.table([[1], [2]], ["a", "a"])):
        with pytest.raises(sshmr.UsageError, match=r"LazyFrame cannot be read|one name"):
            client.map(len, table)


SETTINGS = """
import decimal, multiprocessing, sys, warnings
from concurrent.futures import ProcessPoolExecutor
import numpy as np

class Drift(UserWarning): pass

def outcome(action):
    try:
        return str(action())
    except Exception as error:
        return type(error).__name__
def depth(n): return n and 1 + depth(n - 1)
def observe(_):
    return [
        outcome(lambda: decimal.Decimal(2) / 3),
        outcome(lambda: decimal.Decimal(1) / 0),
        outcome(lambda: np.ones(1) / 0),
        outcome(lambda: np.ones(1) / 3),
        outcome(lambda: warnings.warn("far", Drift)),
        outcome(lambda: warnings.warn("near", Drift)),
        outcome(lambda: warnings.warn("far", np.exceptions.RankWarning)),
        outcome(lambda: depth(1500)),
    ]
def change():
    decimal.setcontext(decimal.Context(50, decimal.ROUND_DOWN, traps=[]))
    np.seterr(divide="raise")
    np.set_printoptions(precision=2)
    warnings.simplefilter("error", (Drift, np.exceptions.RankWarning))
    warnings.filterwarnings("ignore", "near")
    sys.setrecursionlimit(3000)

if __name__ == "__main__":
    import sshmr
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as plain, ProcessPoolExecutor(1, spawn, change) as changed:
        before, after = (pool.submit(observe, 0) for pool in (plain, changed))
        before, after = before.result(), after.result()
    assert sum(a != b for a, b in zip(before, after)) == 7
    with sshmr.connect(slots=1) as client:
        assert list(client.map(observe, [0], checkpoint="kept")) == [before]
        later = client.map(observe, [0])
        change()
        assert list(client.map(observe, [0], checkpoint="kept")) == [after]
        assert client.map_reduce([0], lambda k, v: [(k, observe(v))]) == [(0, after)]
        assert list(later) == [before]  # in a process that has had the other settings
"""


def test_the_callers_settings_hold_in_its_tasks_and_in_no_others(local):
    script = local.write("script.py", SETTINGS)
    done = subprocess.run([sys.executable, script], cwd=local.folder, env=local.env, stderr=-1)
    assert done.returncode == 0, done.stderr.decode()


TOP_LEVEL = """
import calendar, locale, multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
import matplotlib, numpy as np, pandas as pd, polars, yaml; from mpmath import mp
import sshmr

SETTING

def observe(_):
    return [
        calendar.monthcalendar(2026, 2)[0],
        locale.atof("1.234"),
        float(np.std([1, 5, 9])),
        str(pd.Series(["a"]).dtype),
        str(pd.Series([1 / 3])),
        yaml.safe_load("1e-3"),
        str(mp.sqrt(2)),
        [str(matplotlib.rcParams[key]) for key in ("font.size", "lines.solid_capstyle")],
        np.array(matplotlib.rcParams["axes.prop_cycle"].by_key()["color"]).tolist(),
        [value for name, value in os.environ.items() if value == "marked"],
    ]

if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(sshmr.map(observe, [0], slots=1)) == [pool.submit(observe, 0).result()]
"""
CARRIED_OR_HARMLESS = """
import mine
locale.setlocale(locale.LC_NUMERIC, "de_DE.UTF-8")
os.environ["PANDAS_MODE"] = "marked"
pd.options.display.float_format = "{:.2f}".format
np.random.seed(1)
mp.dps = 50
matplotlib.rcParams.update({"font.size": 20, "lines.solid_capstyle": "round"})
matplotlib.rc("axes", prop_cycle=matplotlib.cycler(color=np.eye(3) / 2))
polars.Config.set_tbl_rows(2)
frame = pd.DataFrame({"a": [1]})
frame["b"] = 2
frame.set_index("a", inplace=True)
"""


def run_top_level(local, setting, **variables):
    script = local.write("script.py", TOP_LEVEL.replace("SETTING", setting))
    env = local.env | variables
    return subprocess.run([sys.executable, script], cwd=local.folder, env=env, stderr=-1, text=True)


def test_a_scripts_top_level_gives_what_it_gives_under_spawn(local, german_locale):
    local.write("mine.py", "import calendar\ncalendar.setfirstweekday(6)")
    done = run_top_level(local, CARRIED_OR_HARMLESS, LOCPATH=german_locale)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "setting",
    [
        "calendar.setfirstweekday(6)",
        "for on in [False]: pd.set_option('future.infer_string', on)",
        "if os.name: np.std = np.var",
        "matplotlib.rcParams['font.serif'].insert(0, 'Arial')",
        "loader = yaml.SafeLoader; loader.add_implicit_resolver('hunter2', None, [])",
    ],
)
def test_a_setting_that_tasks_would_miss_is_refused(local, setting):
    message = run_top_level(local, setting).stderr.rpartition("UsageError")[2]
    assert "line 7 of the script changes" in message and "hunter2" not in message
