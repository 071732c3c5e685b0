"""A command prints what plain bash would print, or the job fails."""

import subprocess

import pytest

LONG = "seq 1000000"  # more than a pipe holds, so that it dies when its reader leaves


@pytest.mark.parametrize(
    "command",
    [
        f"{LONG} | head -1 && cat",
        f"set -eu; {LONG} | head -1; cat",
        f"{LONG} | head -1 || echo none",
        f"first=$({LONG} | head -1) && echo $first",
        f"if {LONG} | grep -q 1; then cat; fi",
        "while :; do echo y; done | head -1",
        "cat >f && grep absent f | wc -l && grep a f | wc -l",
        "true | false; echo ${PIPESTATUS[*]} $?; echo a b; echo $_ $#",
        "trap 'echo bye' EXIT; exec 3>&1 4>&1 5>&1 6>&1 7>&1 8>&1 9>&1; cat | cat",
    ],
)
def test_a_command_does_what_it_does_at_a_prompt(local, tmp_path, command):
    local.put(0, "a", "a\n")
    plain = subprocess.check_output(["bash", "-c", command], input="a\n", text=True, cwd=tmp_path)
    done = local.run("-i", "in", "--mapper", command, "-n", 0, "--ok-exit", 1)
    assert done.lines == plain.splitlines()


@pytest.mark.parametrize(
    "shape",
    [
        "%s",
        "%s; echo later",
        "%s || true",
        "(%s) | cat",
        "{ %s; } | cat",
        'echo "$(%s)"',
        "cat <(%s)",
        "f() { %s; }; f; echo later",
        "for n in 1 2; do %s; done",
        "trap 'echo bye' EXIT; %s",
    ],
)
def test_a_failure_inside_a_pipeline_is_never_missed(local, shape):
    local.put(0, "a", "a\n")
    mapper = shape % "sh -c 'exit 7' | cat"
    assert "status 7" in local.run("-i", "in", "--mapper", mapper, "--retries", 0, status=1).stderr
