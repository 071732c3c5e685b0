"""Each mistake is named with its fix, and those that can be are found before any map starts."""

import pytest

from tests.support.sshd import free_port

MISTAKES = {
    "no match": (("-i", "absent*"), 2, "no file matches absent*"),
    "no input": ((), 2, "the job has no input"),
    "output exists": (("-i", "in", "-o", "in"), 2, "already exists"),
    "dangling link": (("-i", "in", "-i", "links"), 1, "links/gone"),
    "syntax": (("broken.py", "-i", "in"), 2, "broken.py, line 1"),
    "no job file": (("absent.py", "-i", "in"), 2, "cannot read"),
    "no job": (("empty.py", "-i", "in"), 2, "defines no job"),
    "misnamed": (("misnamed.py", "-i", "in"), 2, "defines reduce but no reducer"),
    "stdin": (("-i", "-"), 2, "--upload -"),
    "module": (("needy.py", "-i", "in"), 2, "the module absent_module"),
    "map-only": (("-i", "in", "-n", 0, "--aggregate", "sum"), 2, "map-only"),
    "fields": (("-i", "in", "--partition-fields", 2), 2, "add --key-fields 2"),
    "memory": (("-i", "in", "--memory", "lots"), 2, "is not a size"),
    "encoding": (("-i", "in", "--encoding", "klingon"), 2, "klingon"),
}


@pytest.mark.parametrize(("arguments", "status", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_stop_the_job_before_any_map(local, arguments, status, message):
    local.put(0, "a", "a\n")
    local.write("broken.py", "def mapper(:")
    local.write("empty.py", "")
    local.write("misnamed.py", "def combiner(k, vs): pass\ndef reduce(k, vs): pass")
    local.write("needy.py", "import absent_module")
    local.write("links/fine", "b\n").with_name("gone").symlink_to("nowhere")
    mapper = ("--mapper", f"touch {local.root}/mapped")
    assert message in local.run(*arguments, *mapper, status=status).stderr
    assert not (local.root / "mapped").exists()
    assert local.leftovers() == []


def test_unreachable_hosts_are_one_message(ssh):
    ssh.put(0, "a", "a\n")
    closed = {"port": free_port()}
    ssh.configure({"node2": closed, "node3": closed})
    error = ssh.run("-i", "in", "-o", "out", status=1).stderr
    assert error.count("node[2-3]") == 1
    assert ssh.leftovers() == []
    assert list(ssh.folder.iterdir()) == []
    partial = ssh.run("-i", "in", "--allow-partial", status=3)
    assert partial.lines == ["a"]
    assert "node3" in partial.stderr


def test_a_failing_mapper_shows_host_file_line_and_its_own_traceback(ssh):
    path = ssh.put(1, "numbers", "1\n" * 18_203 + "-\n1\n")
    job = ssh.write("job.py", "def mapper(path, line):\n    yield int(line), 1\n")
    error = ssh.run(job, "-i", "in", status=1).stderr
    assert "the mapper failed on node2" in error
    assert f"{path}, line 18,204" in error
    assert "yield int(line), 1" in error
    assert "ValueError: invalid literal for int() with base 10: '-'" in error
    assert "sshmr/worker" not in error


BAD_JOBS = {
    "list key": ("def mapper(k, v): yield [v], 1", "a key cannot be of type list"),
    "nan key": ("def mapper(k, v): yield float('nan'), 1", "NaN cannot be a key"),
    "no pair": ("def mapper(k, v): yield 'ab'", "which is not a pair"),
    "return": ("def mapper(k, v): return 'ab', 1", "the mapper returned ('ab', 1)"),
    "return of tuples": (
        "def mapper(k, v): return ((1, 2), 0), ((1, 2), 0)\ndef reducer(k, vs): return k, (3, 4)",
        "the reducer returned ((1, 2), (3, 4))",
    ),
    "return of zero": ("def reducer(k, vs): return 0", "the reducer returned 0"),
    "combiner's return": ("def combiner(k, vs): return 0", "the combiner returned 0"),
    "one argument": ("def mapper(line): yield line, 1", "mapper(key, value)"),
    "dict": ("def mapper(k, v): return {('a', 'b'): 2}", "returned a dict"),
    "stop": ("def mapper(k, v): return [(next(iter('')), 1)]", "raised StopIteration"),
    "exit": ("def mapper(k, v): raise SystemExit(0)", "the mapper failed"),
    "hard exit": ("import os\ndef mapper(k, v): os._exit(0)", "before it finished"),
    "reducer": ("def reducer(k, vs): yield k, 1 / 0", "the reducer failed"),
    "combiner": ("def combiner(k, vs): yield k, 1 / 0", "the combiner failed"),
}


@pytest.mark.parametrize(("source", "message"), BAD_JOBS.values(), ids=BAD_JOBS)
def test_faulty_code_never_gives_a_short_answer(local, source, message):
    local.put(0, "a", "a\nb\n")
    outcome = local.run(local.write("job.py", source), "-i", "in", "--retries", 0, status=1)
    assert message in outcome.stderr
    assert outcome.stdout == b""


def test_a_script_that_was_not_shipped_is_named(local):
    local.put(0, "a", "a\n")
    error = local.run("-i", "in", "--mapper", "python3 words.py", "--retries", 0, status=1).stderr
    assert "ship words.py with --file" in error
