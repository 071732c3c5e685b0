"""Help, typos, completion, and the reference page that has to match them."""

import re

import click
import pytest

from sshmr import cli
from sshmr.cli.summary import conclude
from sshmr.coordinator.shuffle.routes import REFUSED
from sshmr.job.options import Job
from tests.cli.synthetic import large_record
from tests.support.site import REPOSITORY

REFERENCE = (REPOSITORY / "docs" / "reference.md").read_text()


def command(name):
    return cli.sshmr.get_command(click.Context(cli.sshmr), name)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("resme", "Did you mean 'resume'?"),
        ("ls", "Did you mean 'jobs'?"),
        ("job.py", "Did you mean 'run job.py'?"),
        ("run --maper cat", "--mapper"),
        ("run --format cvs", "'csv'"),
        ("run --top 0", "See sshmr run --help"),
        ("run --env A", "is not NAME=VALUE"),
        ("rerun 20270102-k3f9qm", "TASK"),
    ],
)
def test_a_usage_error_is_one_line(sshmr, arguments, expected):
    status, stdout, stderr = sshmr(*arguments.split())
    assert (status, stdout) == (2, "")
    assert re.fullmatch(r"error: .*\n", stderr)
    assert expected in stderr


@pytest.mark.parametrize("setting", ["K hunter2", "hunter2", "K:hunter2", "K hunter2=="])
def test_a_mistyped_variable_is_not_echoed(sshmr, setting):
    for words in (["run", "--env", "A=1", "--env"], ["streaming", "-cmdenv", "A=1", "-cmdenv"]):
        paths = ["-input", "in", "-output", "out"] if "streaming" in words else []
        status, _, stderr = sshmr(*words, setting, *paths)
        assert status and "number 2 is not NAME=VALUE" in stderr and "hunter2" not in stderr


def test_spark_takes_no_hosts(sshmr):
    status, _, stderr = sshmr("run", "--spark", "local", "-c", "cluster.yaml")
    assert status == 2
    assert "leave out -c and -H" in stderr


def test_help_is_grouped_has_examples_and_fits_80_columns(sshmr, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert re.fullmatch(r"sshmr \d+\.\d+\S*\n", sshmr("--version")[1])
    for name in ("--help", *cli.COMMANDS):
        status, text, _ = sshmr(name, "--help")
        assert status == 0
        assert max(map(len, text.splitlines())) <= 80, name
    assert re.search(r"\nOutput:\n  -o, --output DIR.*\nExamples:\n", sshmr("run", "-h")[1], re.S)


def test_completion_offers_commands_options_and_job_ids(sshmr, monkeypatch):
    job = large_record(hosts=8, maps=8, reduces=1).id
    monkeypatch.setenv("_SSHMR_COMPLETE", "bash_complete")
    for typed, offered in [("res", "resume"), ("run --agg", "--aggregate"), ("logs 2", job)]:
        monkeypatch.setenv("COMP_WORDS", f"sshmr {typed}")
        monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
        assert sshmr()[1].split() == [f"plain,{offered}"]


@pytest.mark.parametrize("typed", ["run lo", "run -i lo", "grep word lo", "report -o lo"])
def test_completion_leaves_paths_to_the_shell(sshmr, monkeypatch, typed):
    monkeypatch.setenv("_SSHMR_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"sshmr {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert sshmr()[1].split() == ["file,lo"]


@pytest.mark.parametrize("name", sorted(cli.COMMANDS.keys() - {"streaming"}))
def test_the_reference_lists_exactly_the_options_of_each_command(name):
    section = re.search(rf"^## `sshmr {name}\b.*?(?=^## )", REFERENCE, re.M | re.S)[0]
    cells = " ".join(re.findall(r"^\| (`-.*?`) \|", section, re.M))
    options = [option for option in command(name).params if isinstance(option, click.Option)]
    assert set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", cells)) == {
        flag for option in options for flag in option.opts
    }


def test_the_reference_and_the_help_give_the_real_defaults():
    assert re.findall(r"^## `sshmr (\w+)", REFERENCE, re.M) == list(cli.COMMANDS)
    job = Job()
    helps = {option.name: getattr(option, "help", "") for option in command("run").params}
    for name in ("format", "output_format", "retries", "task_timeout", "host_timeout", "memory"):
        default = f"{job.memory >> 20}M" if name == "memory" else getattr(job, name)
        assert f"Default: {default}." in helps[name]
        assert re.search(rf"^\| `--{name.replace('_', '-')} \w+` \| {default} \|", REFERENCE, re.M)


@pytest.mark.parametrize(("shuffle_end", "hinted"), [(90, True), (51, False)])
def test_the_summary_suggests_a_job_key_only_where_the_relay_held_the_job_up(
    capsys, shuffle_end, hinted
):
    record = large_record(hosts=8, maps=8, reduces=1)
    relayed = {"from": "a", "to": "b", "route": "relay", "bytes": 9, "reason": REFUSED.reason}
    timings = {"seconds": 100, "map": {"end": 50}, "shuffle": {"end": shuffle_end}}
    manifest = record.load("manifest", dict) | {"transfers": [relayed], "timings": timings}
    assert conclude(record, manifest, quiet=False) == 0
    assert ("the relay was the bottleneck" in capsys.readouterr().err) == hinted
