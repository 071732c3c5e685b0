"""Passwords in the URLs of packages, and the values of --env, go no further than they must."""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from tests.support.indexes import only_index, serving
from tests.support.site import wait_for
from tests.support.wheels import build_wheel

SECRET = f"hunter{os.getpid()}x"  # tests that run beside these must not show it to `ps`
HEADER = """\
# /// script
# dependencies = ["beta @ http://HOST/beta/beta-1.0-py3-none-any.whl?token=SECRET", "gamma"]
# [[tool.uv.index]]
# url = 'http://SECRET@HOST'
# ///
"""
JOB = """
import alpha, beta, gamma, gc, os, time
def mapper(path, line):
    open("ROOT/began", "w").close()
    while not os.path.exists("ROOT/go"):
        time.sleep(0.02)
    known = [repr(o) for o in gc.get_objects() if type(o) is dict and "slot_key" in o]
    assert known
    yield alpha.VERSION + beta.VERSION + gamma.VERSION, known[0]
"""


def files_with_the_secret(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def commands_with_the_secret():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if SECRET.encode() in (command := path.read_bytes()):
                yield command


def test_a_password_stays_in_the_coordinators_memory_and_a_resume_needs_none(make_site):
    site, commands = make_site(1), set()
    for name in ("alpha", "beta", "gamma"):
        build_wheel(site.root / "index" / name, name)
    site.put(0, "a", "x\n")
    with serving(
        site.root / "index", SECRET, lambda: commands.update(commands_with_the_secret())
    ) as host:
        site.env.update(only_index(f"http://{host}", site.root))
        header = HEADER.replace("HOST", host).replace("SECRET", SECRET)
        site.write("job.py", header + JOB.replace("ROOT", str(site.root)))
        wheel = f"alpha @ http://bob:{SECRET}@{host}/alpha/alpha-1.0-py3-none-any.whl"
        job = site.spawn("run", "job.py", "-i", "in", "--with", wheel)
        wait_for(lambda: (site.root / "began").exists() or job.poll(), "the task")
        job.send_signal(signal.SIGINT)
        assert SECRET not in site.finish(job, status=130).stderr
    assert [b"-m\0sshmr\0run" in command for command in commands] == [True]  # as it was typed
    assert list(site.work_dirs()[0].glob("*/files/job.py"))
    kept = [*site.work_dirs(), site.root / "state", site.root / "cache"]
    assert files_with_the_secret(*kept) == []

    (site.root / "go").touch()
    [(versions, spec)] = site.sshmr("resume").table.items()
    assert versions == "1.01.01.0" and SECRET not in spec
    assert SECRET.encode() not in site.sshmr("report", "-o", "-").stdout
    assert files_with_the_secret(*kept) == []

    shutil.rmtree(site.root / "cache")
    assert "keeps no URLs" in site.sshmr("rerun", site.record().name, "m00000", status=None).stderr


def test_the_values_of_env_are_kept_only_for_a_resume_or_the_rerun_of_a_failure(local):
    local.put(0, "a", "x\n")
    options = ("-i", "in", "--env", f"TOKEN={SECRET}", "--retries", "0", "--mapper")
    local.run(*options, 'echo "length ${#TOKEN}" >&2; exit 1', status=1)
    failed = local.record()
    assert f"length {len(SECRET)}" in local.sshmr("rerun", failed.name, "m00000", status=1).stderr

    local.run(*options, "cat")
    local.run(*options, "cat", "-i", "missing", status=2)
    assert files_with_the_secret(local.root) == [failed / "job.json"]

    latest = local.record()
    stored = json.loads((latest / "job.json").read_text())  # as an earlier release left it
    stored["job"] |= {"env": {"TOKEN": SECRET}, "packages": [f"a @ http://b:{SECRET}@c/a.whl"]}
    (latest / "job.json").write_text(json.dumps(stored))
    local.sshmr("clean")
    assert files_with_the_secret(local.root) == []
    assert local.record() == latest

    assert "--env TOKEN=VALUE" in local.sshmr("rerun", failed.name, "m00000", status=2).stderr
    again = local.sshmr("rerun", failed.name, "m00000", "--env", "TOKEN=new", status=1)
    assert "length 3" in again.stderr
