"""Under `--split --ignore-names`, one command reads many files."""

import gzip

import pytest

JOINED = ("-i", "in", "--split", "--ignore-names", "--slots", 1, "-n", 0)
FILES = 40


def starts_and_lines(site, *options, status=0):
    mapper = """awk 'BEGIN { print "start" } 1'"""
    lines = site.run(*JOINED, "--mapper", mapper, *options, status=status).lines
    return lines.count("start"), sorted(line for line in lines if line != "start")


@pytest.mark.parametrize(
    ("form", "shapes", "line"),
    [
        ("lines", ["%d", "%d\r\n", "\ufeff%d\n", "%d\r"], "%d"),
        ("raw", ["%d", "%d\n"], "%d"),
        ("jsonl", ["[%d]", "\ufeff[%d]\n"], "[%d]"),
        ("csv", ["n,m\n%d,x", '\ufeffn;m\r\n"%d";x\r\n'], "%d\tx"),
    ],
)
def test_each_file_is_read_as_if_it_were_alone(local, form, shapes, line):
    expected = {str(local.put(0, "empty", "")): (0, 0)}
    for number in range(FILES):
        content = (shapes[number % len(shapes)] % number).encode()
        path = local.put(0, f"f{number}", gzip.compress(content) if number % 3 else content)
        expected[str(path)] = path.stat().st_size, 1
    starts, lines = starts_and_lines(local, "--format", form)
    manifest = local.manifest()
    assert lines == sorted(line % number for number in range(FILES))
    assert starts == manifest["tasks"]["maps"] < FILES / 2
    assert {one["path"]: (one["bytes"], one["records"]) for one in manifest["inputs"]} == expected


@pytest.fixture
def numbered(local):
    for number in range(FILES):
        local.put(0, f"f{number:02}", f"{number:02}\n")
    return local


def test_a_command_that_could_tell_the_files_apart_starts_for_each(numbered):
    assert starts_and_lines(numbered, "--format", "whole")[0] == FILES
    lengths = numbered.run(*JOINED, "--mapper", "echo $mapreduce_map_input_length")
    assert lengths.lines == ["3"] * FILES
    for alone in ("--split", "--ignore-names"):
        assert numbered.run("-i", "in", alone, "--mapper", "wc -l").lines == ["1"] * FILES


def test_a_joined_command_is_told_of_no_file_and_keeps_its_folder(numbered):
    mapper = 'while read n; do echo $n >>"$SSHMR_OUTPUT_DIR/$mapreduce_task_id"; done; env'
    numbered.run(*JOINED, "--mapper", f"{mapper} | grep '^map.input'", "-o", "out")
    written = [path.read_text() for path in (numbered.folder / "out" / "files").iterdir()]
    assert sorted("".join(written).split()) == [f"{number:02}" for number in range(FILES)]
    told = {word for part in numbered.folder.glob("out/part*") for word in part.read_text().split()}
    assert told == {"map_input_file=", "map_input_start=", "map_input_length="}


def test_only_a_bad_file_is_blamed(numbered):
    bad = numbered.put(0, "f22.gz", gzip.compress(b"lost\n" * 99_999)[:-9])
    _, lines = starts_and_lines(numbered, "--allow-partial", status=None)
    assert lines == [f"{number:02}" for number in range(FILES)]
    assert [one["path"] for one in numbered.manifest()["omitted"]] == [str(bad)]
    bad.unlink()
    failed = numbered.run(*JOINED, "--mapper", "awk '/21/ { exit 7 }'", status=1)
    assert "or a file that the same command read before it" in failed.stderr
