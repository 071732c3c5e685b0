"""Which bytes programs see, and which reach the parts."""

import gzip
import hashlib
import random

import pytest
from msgspec.structs import replace

from sshmr.cli.progress.watch import start_job
from sshmr.inventory import local_cluster
from sshmr.job.options import MIN_MEMORY
from sshmr.streaming.translation import Arguments, translate

BY_FIELD = "-partitioner org.apache.hadoop.mapred.lib.KeyFieldBasedPartitioner"
COMPARATOR = "org.apache.hadoop.mapred.lib.KeyFieldBasedComparator"
SUM = """'awk -F"\t" "{ n[$1] += $2 } END { for (k in n) print k FS n[k] }"'"""


def test_defaults_are_one_sorted_part_with_a_tab_after_each_bare_key(hadoop):
    result = hadoop("", b"\xef\xbb\xbfb\r\na\x01\t1\ra\t2\t3\n\n\xff\na")
    assert result.parts == {"part-00000": b"\t\na\t\na\t2\t3\na\x01\t1\nb\t\n\xff\t\n"}
    assert (result.folder / "_SUCCESS").exists()


def test_a_reducer_reads_the_tab_and_its_output_gains_one(hadoop):
    result = hadoop("-mapper cat -reducer 'tr \\t _'", "b\tx\na\n")
    assert result.data == b"a_\t\nb_x\t\n"


def test_a_cr_ends_a_line_of_a_programs_output(hadoop):
    line = r"""-mapper "printf 'b\rA\r\nc;d'" -reducer "tr ';' '\r'" """
    assert hadoop(line, "").data == b"A\t\nb\t\nc\t\nd\t\n"


@pytest.mark.parametrize(
    "line",
    [
        "-reducer NONE -numReduceTasks 3",
        "-numReduceTasks 0 -reducer false -combiner false",
        "-D mapred.reduce.tasks=0",
    ],
)
def test_map_only_keeps_the_order_and_gives_each_file_a_part(hadoop, local, line):
    for number in range(12):
        local.write(f"in/{number:02}", f"z{number}\na\t1\n")
    parts = hadoop(f"-input in -mapper cat {line}").parts
    assert parts == {f"part-{n:05}": b"z%d\t\na\t1\n" % n for n in range(12)}


def test_each_separator_and_key_length_applies_at_its_own_place(hadoop):
    result = hadoop(
        "-D stream.map.input.field.separator=? -D stream.map.output.field.separator=::"
        " -D stream.num.map.output.key.fields=2 -D stream.reduce.input.field.separator=,"
        " -D stream.reduce.output.field.separator=: -D stream.num.reduce.output.key.fields=3"
        " -D mapreduce.output.textoutputformat.separator=| -mapper cat -reducer cat",
        "b::2::x::y\na::1\nc\n",
    )
    assert result.data == b"a::1,|\nb::2,x|:y\nc,|\n"


def test_identity_classes_pass_keys_and_values_as_the_mapper_split_them(hadoop):
    library = "org.apache.hadoop.mapred"
    result = hadoop(
        f"-mapper {library}.lib.IdentityMapper -reducer {library}.lib.IdentityReducer"
        f" -inputformat {library}.TextInputFormat -outputformat {library}.TextOutputFormat"
        " -io text -fs local -jobconf mapred.textoutputformat.separator=="
        " -D stream.map.output.field.separator=. -D stream.num.map.output.key.fields=2",
        "1.2\tx.3.4\n1\n",
    )
    assert result.data == b"1=\n1.2\tx=3.4\n"


def test_the_default_partitioner_is_javas_and_an_empty_partition_gives_nothing(hadoop):
    # Text's hash of one byte is 31 plus the byte, which is signed: 128, 129, 132, and -1 + 31.
    result = hadoop(
        "-numReduceTasks 5 -reducer 'wc -l'", b"a\na\nb\ne\ne\ne\n\xff\n\xff\n\xff\n\xff"
    )
    assert list(result.parts.values()) == [b"4\t\n", b"", b"3\t\n", b"2\t\n", b"1\t\n"]


@pytest.mark.parametrize(
    "properties",
    [
        "-D mapreduce.job.reduces=2 -D mapreduce.map.output.key.field.separator=."
        " -D mapreduce.partition.keypartitioner.options=-k1,1"
        f" -D mapreduce.job.output.key.comparator.class={COMPARATOR}"
        f" -D 'mapreduce.partition.keycomparator.options=-k1,1 -k2,2nr' {BY_FIELD}",
        "-Dmapred.reduce.tasks=2 -D map.output.key.field.separator=."
        " -D mapred.text.key.partitioner.options=-k1,1"
        f" -D mapred.output.key.comparator.class={COMPARATOR}"
        " -D 'mapred.text.key.comparator.options=-k 1,1 -k2,2nr'"
        " -D mapred.partitioner.class=KeyFieldBasedPartitioner",
        "-numReduceTasks 2 -D map.output.key.field.separator=. -D num.key.fields.for.partition=1"
        " -D mapred.text.key.partitioner.options=-k2,2"
        f" -D mapred.output.key.comparator.class={COMPARATOR}"
        " -D 'mapred.text.key.comparator.options=-nr -k1,1r -k2,2' -combiner cat"
        " -D mapreduce.job.partitioner.class=KeyFieldBasedPartitioner",
    ],
    ids=["new", "old", "oldest"],
)
def test_secondary_sort(hadoop, properties):
    result = hadoop(f"{properties} -reducer cat", "a.9\tp\nb.1\tq\na.10\tr\nb.-3\ts\nb.20\tt\n")
    assert result.parts == {
        "part-00000": b"b.20\tt\nb.1\tq\nb.-3\ts\n",
        "part-00001": b"a.10\tr\na.9\tp\n",
    }


def test_a_combiner_shrinks_the_shuffle_and_may_not_change_a_key(hadoop):
    result = hadoop(f"-combiner {SUM} -reducer cat", "a\t1\nb\t2\na\t3\na\t1\n")
    assert result.data == b"a\t5\nb\t2\n"
    assert result.manifest["shuffles"][0]["sent"]["records"] == 2
    assert "key" in hadoop("-combiner 'tr a b'", "a\t1\n", status=1).stderr


def test_a_combiner_keeps_a_key_of_several_fields(hadoop):
    line = "-D stream.num.map.output.key.fields=2 -D mapred.textoutputformat.separator=| "
    assert hadoop(line + "-combiner uniq", "a\tb\tc\na\tb\tc\nd\n").data == b"a\tb|c\nd|\n"


def test_more_than_fits_in_memory_is_combined_partitioned_and_ordered(tmp_path):
    rng = random.Random(3)
    records = [(rng.choice("ab"), rng.randrange(-50_000, 50_000)) for _ in range(120_000)]
    (tmp_path / "in").write_text("".join(f"{name}\t{n}\t1\n" for name, n in records))
    words = (
        f"-input {tmp_path}/in -output {tmp_path}/out -numReduceTasks 2 -combiner cat {BY_FIELD}"
        " -D stream.num.map.output.key.fields=2 -D mapred.text.key.partitioner.options=-k1,1"
        f" -D mapred.output.key.comparator.class={COMPARATOR}"
        " -D mapred.text.key.comparator.options=-k2nr"
    )
    job = replace(translate(Arguments(words.split()))[0], memory=MIN_MEMORY)
    assert start_job(job, local_cluster(), quiet=True) == 0
    for part, wanted in enumerate("ba"):
        numbers = sorted((n for name, n in records if name == wanted), reverse=True)
        lines = (tmp_path / f"out/part-0000{part}").read_text().splitlines()
        assert lines == [f"{wanted}\t{n}\t1" for n in numbers]


def test_aggregate_has_every_type(hadoop, local):
    local.write(
        "in/1",
        "LongValueSum:s\t2\nLongValueSum:s\t2\nDoubleValueSum:d\t1e16\nDoubleValueSum:d\t1\n"
        "LongValueMax:hi\t9\nLongValueMin:lo\t-2\nStringValueMax:z\t9\nStringValueMin:a\t9\n"
        "UniqValueCount:u\tx\nUniqValueCount:u\ty\nValueHistogram:h\tx\nValueHistogram:h\ty\t3\n",
    )
    local.write(
        "in/2",
        "LongValueSum:s\t-7\nDoubleValueSum:d\t-1e16\nlongvaluesum:a:b\t1\n"
        "LongValueMax:hi\t10\nLongValueMin:lo\t-10\nStringValueMax:z\t10\nStringValueMin:a\t10\n"
        "UniqValueCount:u\tx\nValueHistogram:h\ty\t2\n",
    )
    assert hadoop("-input in -mapper cat -reducer aggregate").data.decode().splitlines() == [
        "d\t1.0",
        "hi\t10",
        "lo\t-10",
        "s\t-3",
        "z\t9",
        "a\t10",
        "u\t2",
        "h\t2\t1\t5\t5\t3.0\t2.0",
        "a:b\t1",
    ]


@pytest.mark.parametrize(
    ("data", "named"), [("Sum:a\t1", "Sum:a"), ("LongValueSum:a\t1.5", "'1.5' is not a whole")]
)
def test_aggregate_names_what_it_cannot_use(hadoop, data, named):
    assert named in hadoop("-reducer aggregate", data, status=1).stderr


@pytest.mark.parametrize(
    "properties",
    [
        "-D mapreduce.output.fileoutputformat.compress=true"
        " -D mapreduce.output.fileoutputformat.compress.codec={codec}",
        "-D mapred.output.compress=true -D mapred.output.compression.codec={codec}",
    ],
    ids=["new", "old"],
)
def test_lazy_gzip_parts_keep_their_numbers_and_match_the_manifest(hadoop, properties):
    properties = properties.format(codec="org.apache.hadoop.io.compress.GzipCodec")
    result = hadoop(f"{properties} -lazyOutput -numReduceTasks 5", "a\nb\nb\n")
    assert {name: gzip.decompress(data) for name, data in result.parts.items()} == {
        "part-00003.gz": b"a\t\n",
        "part-00004.gz": b"b\t\nb\t\n",
    }
    assert {part["name"]: part["sha256"] for part in result.manifest["parts"]} == {
        name: hashlib.sha256(data).hexdigest() for name, data in result.parts.items()
    }
    assert len(list(result.folder.iterdir())) == 4
    assert hadoop(f"-input {result.folder}/*").data == b"a\t\nb\t\nb\t\n"
