"""Progress in a real terminal and in a pipe. A job waits at a gate until the test has looked."""

import re
import shlex
import shutil
import subprocess

import pytest

from sshmr.cli.progress.display import Phase, Rates, Snapshot
from sshmr.cli.progress.panel import job_lines
from tests.support.site import SSHMR, wait_for
from tests.support.tiers import require


def gated(site):
    """A mapper that waits where its file's name ends in "late"."""
    wait = f"until [ -e {site.folder}/gate ]; do sleep 0.2; done"
    count = "echo reporter:counter:files,seen,1 >&2"
    return f"case $map_input_file in *late) {wait};; esac; {count}; cat"


@pytest.fixture
def tmux(tmp_path_factory):
    require("terminal", shutil.which("tmux"), "install tmux")
    socket = tmp_path_factory.mktemp("tmux") / "s"

    def call(*arguments, **options):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", socket, *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", **options).stdout

    yield call
    call("kill-server")


def test_a_terminal_shows_a_lost_host_and_is_left_tidy_by_ctrl_c(make_site, tmux):
    site = make_site(2)
    site.put(0, "early", "a\n")
    site.put(1, "late", "b\n")
    job = ["run", "-c", str(site.inventory), "-i", "in", "--mapper", gated(site)]
    script = f"trap : INT; {shlex.join([*SSHMR, *job])}; echo status $?; read _"
    env = {**site.env, "CI": "", "NO_COLOR": "1"}
    tmux("new", "-d", "-x", "80", "-y", "24", "sh", "-c", script, cwd=site.folder, env=env)

    def screen_with(text):
        return wait_for(lambda: text in (s := tmux("capture-pane", "-p")) and s, text)

    assert re.search(r"^  map .*% +1/2 ", screen_with("files.seen 1"), re.M)
    site.cluster.servers[1].stop()
    assert "1 down" in screen_with("node2, waiting")
    assert not re.search(r"\x1b\[(\d+;)*(3[0-8]|9\d)[;m]", tmux("capture-pane", "-p", "-e"))
    tmux("send-keys", "C-c")
    screen = screen_with("status 130")
    assert f"sshmr resume {site.record().name}" in screen
    assert "node2 is down" in screen
    assert "1/2" not in screen


def test_a_pipe_gets_plain_lines_without_importing_rich(local):
    local.put(0, "late", "a\n")
    local.env["PYTHONPROFILEIMPORTTIME"] = "1"
    with open(log := local.root / "log", "wb") as stderr:
        job = local.spawn("run", "-i", "in", "--mapper", gated(local), "-v", stderr=stderr)
    try:
        wait_for(lambda: re.search(r"^\d+:\d\d map \d+%", log.read_text(), re.M), "a line")
    finally:
        local.write("gate", "")
    assert (job.communicate()[0], job.returncode) == (b"a\n", 0)
    text = log.read_text()
    assert re.search(r"^\d+:\d\d m00000 on local: done after", text, re.M)
    assert not re.search("[\x1b\r]", text)
    assert "sshmr.cli.progress" in text
    assert not re.search(r"\| +(rich|jinja2)$", text, re.M)


def test_quiet_says_nothing(local):
    outcome = local.run("--upload", "-", "-q", stdin=b"a\n")
    assert (outcome.stdout, outcome.stderr) == (b"a\n", "")


@pytest.mark.parametrize("ascii_only", [False, True])
def test_200_hosts_and_large_figures_fit_80_by_24(ascii_only):
    hosts = {f"web{n:03}": "busy" for n in range(200)} | {"web007": "slow", "web009": "lost"}

    def snapshot(now, share):
        phases = [Phase("map", share, int(share * 2**42), (int(share * 10_000), 10_000))]
        phases += [Phase(f"reduce {n}", 0, 0, (0, 256)) for n in range(1, 13)]
        return Snapshot(now, phases, hosts, {"web009": "\x1b[2J"}, None, {})

    rates = Rates()
    rates.rows(snapshot(0, 0.25))
    later = snapshot(3600, 0.5)
    lines = [line.plain for line in job_lines(later, rates.rows(later), 3, 77, ascii_only)]
    assert len(lines) < 20
    assert max(map(len, lines)) <= 77
    assert " ".join(lines[0].split()[2:]) == "50% 5000/10000 2.0 TiB 291.3 MiB/s 2:00:00 left"
    text = "\n".join(lines)
    assert text.isascii() == ascii_only
    assert re.search(r"198 busy.*1 slow.*1 lost.*slow +web007\n +lost +web009: \\x1b", text, re.S)
