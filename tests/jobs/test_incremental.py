import os
import subprocess
import sys

import pytest


def counting(site):
    """Options for a count whose mapper notes what it is given."""
    mapper = f'tee -a {site.root}/mapped; echo reporter:counter:maps,run,1 >&2; echo "$TAG"'
    return "-i", "in", "--mapper", mapper, "--aggregate", "count", "--incremental", "-n", 2


def mapped(site):
    path = site.root / "mapped"
    lines = sorted(path.read_text().split()) if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


def test_only_new_and_changed_files_are_mapped(site):
    for host, name in enumerate("abc"):
        last = site.put(host, name, f"{name}\n")
    site.run(*counting(site))
    assert mapped(site) == ["a", "b", "c"]
    site.put(0, "0-new", "n\n")
    last.write_text("x\n")
    assert site.run(*counting(site)).table == {"": "4", "a": "1", "b": "1", "n": "1", "x": "1"}
    assert mapped(site) == ["n", "x"]
    assert site.manifest()["counters"] == {"maps.run": 4}
    assert site.leftovers()
    site.sshmr("clean")
    assert site.leftovers() == []


def test_a_change_of_code_environment_or_partitioning_misses(local):
    local.put(0, "a", "a\n")
    local.write("side", "1")
    options = [*counting(local), "--file", "side"]
    local.run(*options)
    for change in (("--env", "TAG=t"), ("-n", 3), ("--format", "raw"), ()):
        mapped(local)
        if not change:
            local.write("side", "2")
        local.run(*options, *change)
        assert mapped(local) == ["a"], change


def test_rotation_hits_only_where_names_are_ignored(local):
    path = local.put(0, "log", "a\n")
    for option, expected in (([], ["a"]), (["--ignore-names"], [])):
        local.run(*counting(local), *option)
        mapped(local)
        path = path.rename(path.with_name(path.name + ".1"))
        assert local.run(*counting(local), *option).table["a"] == "1"
        assert mapped(local) == expected
    name = ("--mapper", 'echo "[$mapreduce_map_input_file]"')
    assert local.run("-i", "in", *name, "--ignore-names").lines == ["[]"]


def test_damaged_and_stale_entries_are_dropped(local):
    local.put(0, "a", "a\n")
    local.run(*counting(local))
    [output] = local.scratch.glob("sshmr-cache-*/*/output")
    output.write_bytes(output.read_bytes()[:-1] + b"?")
    assert local.run(*counting(local)).table == {"": "1", "a": "1"}
    assert mapped(local) == ["a", "a"]
    os.utime(output.parent, (0, 0))
    local.run("-i", "in")
    assert not output.parent.exists()


def test_inherited_variables_count_and_results_are_files_of_their_own(local):
    local.put(0, "a", "x\ny\n")
    local.write("find.sh", "grep $WANTED")
    mapper = ("--file", "find.sh", "--mapper", "sh find.sh")
    options = ("-i", "in", *mapper, "-n", 0, "--incremental", "-o")
    for number, wanted in enumerate("xxy"):
        local.env.update(WANTED=wanted, TMUX_PANE=f"%{number}")
        local.run(*options, number)
        part = local.folder / str(number) / "part-00000"
        assert (part.read_text(), part.stat().st_nlink) == (f"{wanted}\n", 1)
        assert local.manifest()["tasks"]["cached_maps"] == (number == 1)


def test_the_library_sees_an_edit_to_a_module_that_a_function_uses(local):
    local.write("in", "x\n")
    script = """import sshmr, tools
result = sshmr.run(mapper=lambda path, line: [(tools.WORD, 1)], input="in", incremental=True)
print(result.pairs[0][0], result.manifest["tasks"]["cached_maps"])"""
    printed = []
    for word in ("old", None, "newer"):
        if word:
            local.write("tools.py", f"WORD = {word!r}")
        command = [sys.executable, "-c", script]
        printed += subprocess.check_output(command, cwd=local.folder, env=local.env).split()
    assert printed == [b"old", b"0", b"old", b"1", b"newer", b"0"]


@pytest.mark.parametrize("option", [(), ("--ignore-names",)])
def test_an_edit_that_restores_the_modification_time_misses(local, option):
    ends = "same\n" * 2000
    path = local.put(0, "a", f"{ends}old\n{ends}")
    before = path.stat()
    assert "old" in local.run(*counting(local), *option).table
    path.write_text(f"{ends}new\n{ends}")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert local.run(*counting(local), *option).table == {"": "1", "new": "1", "same": "4000"}
