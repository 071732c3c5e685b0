"""In every shell, a command prints what it would print at a prompt, or it fails."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sshmr.worker.errors import Failure
from sshmr.worker.operators.command import CommandOperator
from sshmr.worker.operators.shell import Shell
from sshmr.worker.runtime import processes
from tests.support.tiers import require

INPUT = b"a 1\nb 2\n"
LONG = "seq 100000"  # more than a pipe holds, so that it dies when its reader leaves
CRASH = "sh -c 'exit 1'"
PYTHON = f"{sys.executable} -SIc"
COUNTS = f"{PYTHON} 'for n in range(10**6): print(n)'"  # which takes a broken pipe for an error


@pytest.fixture(params=["bash", "dash", "busybox"])
def shell(request, tmp_path, monkeypatch):
    """The shell that commands get, through a link that lets BusyBox know its part."""
    require("shells", shutil.which(request.param), f"install {request.param}")
    link = tmp_path / ("bash" if request.param == "bash" else "sh")
    link.symlink_to(shutil.which(request.param))
    monkeypatch.setattr("sshmr.worker.operators.shell.find_shell", lambda: [str(link)])
    monkeypatch.chdir(tmp_path)
    return link


def run(command, ok_exit=()):
    job = {"ok_exit": ok_exit}
    context = SimpleNamespace(job=job, scratch=os.getcwd(), steps=0)
    return b"".join(CommandOperator(context, "mapper", command).run([INPUT]))


def at_a_prompt(shell, command):
    (file := shell.with_name("input")).write_bytes(INPUT)
    with file.open() as stdin:
        return subprocess.run([shell, "-c", command], stdin=stdin, stdout=subprocess.PIPE).stdout


SUCCESSES = [
    f"{LONG} | sort | head -1 && cat",
    f"set -eu; {LONG} | head -1; cat",
    f"{LONG} | head -1 || echo none",
    f"first=$({LONG} | head -1) && echo $first",
    f"if {LONG} | grep -q 1; then cat; fi",
    "while :; do echo y; done | head -1",
    "cat >f && grep absent f | wc -l && grep a f | wc -l",
    "grep absent",
    "grep -c absent",
    """awk -v 'x=a  b' -v y="c'|d"'' -F ' ' '{ print x, y, $2 || 0 }'""",
    "sed s/a/~/ - #c",
    'sed "s,a,$HOME,"',
    r"cut -d\  -f2",
    "exec grep absent",
    'G=$(command -v grep); [ -x "$G" ] && "$G" -c a',
    "command -pv grep; command -V fgrep; type grep | cat",
    "exec grep a; echo never",
    "LC_ALL=C grep absent 2>/dev/null | cut -f1",
    "cat | timeout 9 grep absent",
    "grep a | grep -v a | sort",
    "grep -q absent && echo found",
    "grep -q a && echo found",
    "cat | grep -q absent && echo found",
    "grep -q absent || echo none",
    "! grep -q a && echo clean",
    "grep absent || [ $? -eq 1 ]",
    "{ echo first; grep absent; } | cat",
    "n=$(grep -c absent) && echo $n",
    "only() { grep absent; }; only | cat; only",
    'while read -r line; do echo "$line" | grep a; done',
    "set -e; grep absent | cat; echo later",
    "set -e; { true; echo one; } | cat",
    "false; echo $? | cat",
    "set -u; false; echo $? | cat",
    "case a in b|a) cat | sort -r;; esac",
    "echo 'a | b' \"c | $(echo d | tr d e) `echo f | tr f g`\" h\\|i $((1 | 2)) # j | k",
    "cat <<EOF | sort -r\nx | y\n$(echo z | tr z Z)\nEOF\ncat <<-'E'\n\t$(no | pipe\n\tE",
    "cat |\n  # why\n  sort -r \\\n  | head -1",
    "awk '{ print $1 | \"sort -r\" }'",
    "trap 'echo bye' EXIT; exec 3>&1 4>&1 5>&1 6>&1 7>&1 8>&1 9>&1; cat | cat",
    "head -n1 >/dev/null; wc -l",
    "{ head -n1; sort -r; }",
    "for n in 1 2; do head -n1; done",
    "sh -c 'head -n1; echo; cat'",
    'sed "s/^/$(head -n1)/"',
    'sed "s/^/`head -n1 \\\\-`/"',
    "grep -m1 a; cat | tr b c",
    "cat /dev/stdin /dev/stdin",
    "wc",
    f"{PYTHON} 'import os; print(os.lseek(0, 0, os.SEEK_END))'",
    r"n=`expr \`cat | wc -l\` + 1`; echo $n",
    r'echo "`echo \"a|b\"`"',
    r"echo `echo \$(echo 'a|b' | cat)` `echo a\\|b` `echo a | tr a '\n' # c | d`",
    "shopt -s expand_aliases 2>/dev/null; alias begin='{'\nbegin cat; } | cat",
    "echo() { printf '<%s>' $1; }; echo a | cat",
    "for f in /dev/null /dev/null; do grep z <$f; done",
    "for n in 1 2; do false; echo $? | cat; done",
    "set -e; for n in 1 2; do ! true; echo $? | cat; done",
    f"{COUNTS} | head -1",
    f"set -e; {COUNTS} | cut -c1 | head -2 | sort -r && echo more",
    f"{COUNTS} | grep -q 5 && echo found",
    f"for n in 1 2; do true | {COUNTS} 2>/dev/null; done | {{ read -r n; echo $n; }}",
    f"{LONG} | xargs -n1 echo | head -2",
]
BASH_SUCCESSES = [
    "tr {a,b}",
    "true | grep x; echo ${PIPESTATUS[*]} $? | cat; echo a b; echo $_ $#",
    "set -o pipefail; grep absent | cat",
    "[[ a =~ ^(a|b)$ || b < c ]] && (( 1 | 2 )) && cat |& cat",
    "a=(x 'y | z'); for ((i = 0; i < 2; i++)); do echo ${a[i]}; done | cat",
    "shopt -s lastpipe; cat | read -r first; echo $first",
    "function f { grep absent <<<$'a\\'|'; }; diff <(f | cat) /dev/null",
    "((echo a | cat) | cat)",
    "f() { grep a | cat; }; export -f f; bash -c f; declare -f f | cat",
    "a[1|2]=x; echo ${!a[*]} $[1|2]",
    "sh -c 'echo a >&2' 2>/dev/null |& cat",
    "(set -x; echo a >/dev/null | cat; :) 2>&1 | sort",
    'echo "$BASH_EXECUTION_STRING" | cat',
    "for n in 1 2; do true | grep x; echo ${PIPESTATUS[*]} | cat; done",
    "sh -c 'echo a; echo b >&2' |& head -2",
    "coproc { cat | cat; }; echo a",
]


def test_a_command_does_what_it_does_at_a_prompt(shell):
    for command in SUCCESSES + (BASH_SUCCESSES if shell.name == "bash" else []):
        assert run(command) == at_a_prompt(shell, command), command


def test_grep_reads_text_however_it_is_named(shell):
    for grep in ("grep a", "eval grep a", "${G:-fgrep} a", "{ type grep >/dev/null && grep a; }"):
        assert run(rf"printf 'a\0\n' | {grep}").startswith(b"a"), grep


def test_a_lone_filter_needs_no_shell_unless_one_could_change_it(shell, monkeypatch):
    assert Shell("grep -c 'a b'", ".").words() == ["grep", "-a", "-c", "a b"]
    monkeypatch.setenv("BASH_FUNC_rev%%", "() { echo mine; }")
    assert run("rev") == at_a_prompt(shell, "rev")


def test_a_failure_inside_a_pipeline_is_never_missed(shell):
    shapes = [
        "%s",
        "%s; echo later",
        "%s || true",
        "(%s) | cat",
        "{ %s; } | cat",
        'echo "$(%s)"',
        "echo `%s`",
        "f() { %s; }; f; echo later",
        "for n in 1 2; do %s; done",
        "trap 'echo bye' EXIT; %s",
        "set -e; %s",
        "cat <<E\n$(%s)\nE",
    ]
    for shape in shapes + (["cat <(%s)"] if shell.name == "bash" else []):
        for pipeline in ("sh -c 'exit 7' | cat", "{ exit 7; } | cat", "true | sh -c 'exit 7'"):
            with pytest.raises(Failure) as failure:
                run(shape % pipeline)
            assert "status 7" in failure.value.details["status"], shape % pipeline


@pytest.mark.parametrize("ok_exit", [(), (1,)])
def test_no_match_excuses_only_the_grep(shell, ok_exit):
    for command in [
        "grep absent | cut -f0",
        f"grep absent | {CRASH}",
        f"{CRASH} | grep absent",
        f"grep -q a && {CRASH}",
        f"grep -q absent || {CRASH}",
        f"grep -q absent; {CRASH}",
        f"{{ grep absent; {CRASH}; }} | cat",
        f"for w in absent a; do echo a | grep -q $w && {CRASH}; done",
        "grep a <absent",
        "grep a absent | cat",
        "grep '['",
        "set -e; grep absent; echo never",
        "nosuchtool | cut -f1",
        "for f in /dev/null absent; do grep z <$f; done",
        "for f in /dev/null absent; do { grep z | cat; } <$f; done",
        "for d in . absent; do cd $d && grep z /dev/null; done",
        "for n in 1 2; do if [ $n = 1 ]; then grep z; else false; fi; done",
        "f() { grep z; }; f; f <absent",
        "f() { grep z; }; f; false && f",
    ]:
        with pytest.raises(Failure, match="the mapper failed"):
            run(command, ok_exit)


def test_a_crash_is_not_taken_for_being_cut_short(shell):
    for command in [
        "false | true",
        f"{PYTHON} 'print(1); 1 / 0' | head -1",
        f"{{ {LONG}; exit 1; }} | sort | head -1",
        f"for n in 0 1; do {{ {LONG}; exit $n; }} | sort | head -1; done",
        f"{LONG} | xargs -n20000 false | head -2",
    ]:
        with pytest.raises(Failure, match="the mapper failed"):
            run(command)


def test_an_accepted_status_hides_no_crash(shell):
    assert run("cat; exit 1", [1]) == INPUT
    assert run("cat; echo reporter:counter:a,b,1 >&2; exit 1", [1]) == INPUT
    assert run("sh -c 'cat; echo warning >&2; exit 3' | cat", [3]) == INPUT
    assert run("cat; echo warning >&2; exit 2", [2]) == INPUT
    for command, status in [("cat | cut -f0", 1), ("cut -f0", 1), ("cat | sort -k0", 2)]:
        with pytest.raises(Failure) as failure:
            run(command, [status])
        assert "nothing on stderr" in failure.value.details["hint"]


def test_a_failure_names_its_part_of_the_pipeline(shell):
    with pytest.raises(Failure) as failure:
        run("cat | nosuchtool -x | cat")
    assert failure.value.details["status"] == "`nosuchtool -x` exited with status 127"
    assert os.environ["PATH"] in failure.value.details["hint"]


def test_a_syntax_error_is_the_shells_to_report(shell, capfd):
    with pytest.raises(Failure):
        run("cat | 'sort", [2])
    assert "sh: " in capfd.readouterr().err


def test_ps_and_proc_agree_on_the_family_of_a_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as child:
        for table in (processes._processes(), processes._processes_by_ps()):
            assert table[child.pid][:2] == (os.getpid(), child.pid)
