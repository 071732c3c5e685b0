import pytest

from benchmarks.answers import Answer, WrongAnswer, check


def check_parts(folder, parts, *, ordered):
    expected = Answer()
    expected.add([b"a\t1\n", b"b\t2\n"])
    (folder / "_MANIFEST.json").write_text("{}\n")
    for number, part in enumerate(parts):
        (folder / f"part-{number}").write_text(part)
    check(folder, expected, ordered=ordered)


def test_the_order_of_parts_matters_only_to_a_sort(tmp_path):
    check_parts(tmp_path, ["b\t2\n", "", "a\t1\n"], ordered=False)
    with pytest.raises(WrongAnswer, match="not sorted"):
        check_parts(tmp_path, ["b\t2\n", "", "a\t1\n"], ordered=True)


@pytest.mark.parametrize("part", ["", "a\t1\n", "a\t1\nb\t3\n", "a\t1\na\t1\nb\t2\n"])
def test_a_missing_changed_or_doubled_line_is_caught(tmp_path, part):
    with pytest.raises(WrongAnswer):
        check_parts(tmp_path, [part], ordered=False)
