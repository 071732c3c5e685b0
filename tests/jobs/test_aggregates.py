import pytest

FILES = [
    "big\t9007199254740993\ntenths\t0.1\nmixed\t-3\nmixed\t1.50\n",
    "big\t9007199254740993\ntenths\t0.2\nmixed\t1.5\nmixed\t 1e1\n",
    "big\t1\n",
]
EXPECTED = {
    "count": ["3", "4", "2"],
    "sum": ["18014398509481987", "10", "0.3"],
    "min": ["1", "-3", "0.1"],
    "max": ["9007199254740993", "10", "0.2"],
    "mean": ["6004799503160662.0", "2.5", "0.15"],
    "distinct": ["2", "4", "2"],
}


@pytest.mark.parametrize("aggregate", EXPECTED)
def test_aggregates_are_exact(local, aggregate):
    for number, content in enumerate(FILES):
        local.put(number, "a", content)
    expected = dict(zip(["big", "mixed", "tenths"], EXPECTED[aggregate], strict=True))
    assert local.run("-i", "in", "--aggregate", aggregate).table == expected


def test_sums_that_spill_meet_across_plain_and_decimal_blocks(local):
    plain = "".join(f"k{number}\t{number}\n" for number in range(60_000))
    local.put(0, "a", f"{plain}k7\t0.5\nk8\t-8\n{plain}")
    expected = {f"k{number}": str(2 * number) for number in range(60_000)}
    summed = local.run("-i", "in", "--aggregate", "sum", "--memory", "16M", "--mapper", "cat")
    assert summed.table == {**expected, "k7": "14.5", "k8": "8"}


def test_a_python_mapper_and_several_key_fields(local):
    local.put(0, "a", "10\ta\t1\n9\ta\t2\n10\ta\t4\n10\tb\t8\n")
    summing = ("-i", "in", "--aggregate", "sum")
    assert local.run(*summing, "--key-fields", 2).lines == ["10\ta\t5", "10\tb\t8", "9\ta\t2"]
    job = "def mapper(path, line): yield int(line.split()[0]), int(line.split()[2]) / 10"
    assert local.run(local.write("job.py", job), *summing).lines == ["9\t0.2", "10\t1.3"]


@pytest.mark.parametrize("record", ["k\t1_000", "k\tnan", "k", "k\t1,5"])
def test_a_value_that_is_no_number_is_shown(local, record):
    local.put(0, "a", f"k\t1\n{record}\n")
    error = local.run("-i", "in", "--aggregate", "sum", status=1).stderr
    assert f"key 'k', value {record[2:]!r}" in error
    assert "in/0/a" in error


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        (("--aggregate", "sum"), ["\t5", "a\t4"]),
        (("--aggregate", "mean", "--mapper", "awk -F '\t' '{print $1 FS $2}'"), ["\t5", "a\t2"]),
        (("--top", 9), ["\t5", "a\t3", "a\t1"]),
    ],
)
def test_blank_lines_hold_no_number(local, options, lines):
    local.put(0, "a", "\na\t1\n \n\t\na\t3\n\t5\n\n")
    local.put(0, "b", "\n")
    assert local.run("-i", "in", *options).lines == lines


def test_top_is_largest_first_with_ties_by_key(site):
    for host, content in enumerate(["d\t9\nb\t10\n", "a\t9\nC:\\new\t1e3\n", "e\t-1\nc\t9\n"]):
        site.put(host, "a", content)
    assert site.run("-i", "in", "--top", 4).lines == ["C:\\new\t1e3", "b\t10", "a\t9", "c\t9"]
    site.run("-i", "in", "--aggregate", "sum", "--top", 2, "-o", "out")
    assert (site.folder / "out/part-00000").read_text() == "C:\\new\t1000\nb\t10\n"


def test_text_gains_no_escapes_from_passing_through_steps(local):
    local.put(0, "a", "C:\\new\n")
    job = """import sshmr
steps = [sshmr.Step("cat", aggregate="count"), sshmr.Step(), sshmr.Step(aggregate="sum")]"""
    assert local.run(local.write("job.py", job), "-i", "in").lines == ["C:\\new\t1"]
