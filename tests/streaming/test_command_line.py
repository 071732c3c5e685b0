"""Paths, refusals, exit statuses and hosts."""

import gzip
import signal

import pytest

from tests.support.pythons import oldest_and_newest
from tests.support.site import wait_for


def test_input_takes_lists_uris_and_hadoops_patterns(hadoop, local):
    wanted = ["a", "b", "c", "dir/d", "dir/sub/e", "glob/f", "g1", "g2", "h1", "_named"]
    hidden = ["dir/_x", "dir/.x", "glob/_SUCCESS", "glob/_logs/x", "glob/.crc", "g3", "h2"]
    for name in wanted + hidden:
        local.write(name, name)
    hadoop(
        f"-input a,file://{local.folder}/b -input file:{local.folder}/c dir -input glob/*"
        f" --input=g{{1,2,9}},h[^2],_named -output file://{local.folder}/result"
        " -D mapreduce.input.fileinputformat.input.dir.recursive=true"
    )
    assert (local.folder / "result/part-00000").read_text().split() == sorted(wanted)


@pytest.mark.parametrize(
    ("line", "splits"),
    [
        ("", 2),
        ("-D mapreduce.job.maps=3 -D mapred.input.dir.recursive=true", 3),
        ("-D mapred.map.tasks=1", 1),
        ("-D mapreduce.input.fileinputformat.split.minsize=9223372036854775807", 1),
        ("-D mapred.min.split.size=99999999", 1),
    ],
)
def test_a_file_is_split_as_asked(hadoop, line, splits):
    result = hadoop(f"{line} -mapper 'wc -l' -reducer NONE", (b"x" * 4095 + b"\n") * 3600)
    assert result.data == b"%d\t\n" % (3600 // splits) * splits


def test_what_has_no_effect_is_named_in_one_line(hadoop):
    idle = [
        "mapreduce.map.memory.mb",
        "io.sort.mb",
        "mapreduce.map.output.compress.codec",
        "mapreduce.map.speculative",
        "mapreduce.map.failures.maxpercent",
        "mapred.text.key.partitioner.options",  # without its partitioner
    ]
    flags = ["-libjars", "-jt", "-mapdebug", "-reducedebug"]
    words = [*(f"{flag} x" for flag in flags), *(f"-D {name}=0" for name in idle)]
    result = hadoop(" ".join(["-q -partitioner HashPartitioner", *words]), "a\n")
    assert result.stderr == f"ignored, with no effect on the result: {', '.join(flags + idle)}\n"
    assert result.data == b"a\t\n"


def test_a_program_that_will_not_run_is_named(hadoop, local):
    for name in "ab":
        local.write(name, name)
    result = hadoop("-q --upload a b -combiner false -reducer false -numReduceTasks 0")
    assert result.stderr == "ignored, with no effect on the result: -combiner, -reducer\n"
    assert result.data == b"a\t\nb\t\n"


COMPARING = "-D mapred.output.key.comparator.class=KeyFieldBasedComparator"
REFUSALS = {
    "-mapper com.example.WordMapper": "com.example.WordMapper",
    "-reducer org.apache.hadoop.mapred.lib.LongSumReducer": "LongSumReducer",
    "-combiner com.example.Sum": "com.example.Sum",
    "-partitioner com.example.KeyFieldBasedPartitioner": "com.example.KeyFieldBasedPartitioner",
    "-inputformat SequenceFileAsTextInputFormat": "SequenceFileAsTextInputFormat",
    "-outputformat org.apache.hadoop.mapred.SequenceFileOutputFormat": "SequenceFileOutputFormat",
    "-inputreader StreamXmlRecord,begin=a": "-inputreader",
    "-io typedbytes": "typedbytes",
    "-conf site.xml": "-conf",
    "-background": "-background",
    "-fs hdfs://namenode.invalid": "hdfs://namenode.invalid",
    "-output hdfs:///out": "hdfs:///out",
    "-files s3a://bucket/x": "s3a://bucket/x",
    "-files absent": "absent",
    "-files x#../y": "x#../y",
    "-files a#x,b#x": "named x",
    "-archives .#x": "is a folder",
    "-D mapred.output.key.comparator.class=com.example.Order": "com.example.Order",
    "-D mapred.output.value.groupfn.class=com.example.Group": "mapred.output.value.groupfn.class",
    "-D mapred.output.compress=true -D mapred.output.compression.codec=SnappyCodec": "SnappyCodec",
    "-D textinputformat.record.delimiter=;": "textinputformat.record.delimiter",
    "-D stream.map.input.ignoreKey=false": "stream.map.input.ignoreKey",
    "-D stream.map.output=rawbytes": "stream.map.output",
    "-D mapred.max.map.failures.percent=5": "mapred.max.map.failures.percent",
    "-D mapreduce.map.failures.maxpercent=5": "mapreduce.map.failures.maxpercent",
    "-D mapreduce.input.linerecordreader.line.maxlength=9": "line.maxlength",
    "-D mapreduce.map.env=A=b": "mapreduce.map.env",
    "-D stream.map.output.field.separator=": "cannot be empty",
    "-D stream.num.map.output.key.fields=0": "stream.num.map.output.key.fields",
    "-D mapred.output.compress=yes": "true or false",
    f"{COMPARING} -D mapred.text.key.comparator.options=-k0": "'-k0'",
    f"{COMPARING} -D mapred.text.key.comparator.options=-rn": "'-rn'",
    "-numReduceTasks -1": "-numReduceTasks",
    "-cmdenv NAME": "NAME=VALUE",
    "-combinr cat": "did you mean -combiner",
    "-o out": "unknown flag -o",
    "-mapper wc -l": "in quotes",
    "-mapper cat ' '": "' ' belongs to no flag",
    "-mapper cat -mapper cat": "twice",
    "-mapper -reducer cat": "-mapper needs a value",
    "-mapper python map.py": "map.py",
    '-mapper "awk \'"': "unclosed quote",
    "-H @web": "is a group",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_a_refusal_names_its_cause(hadoop, line):
    result = hadoop(line, "a\n", status=3)
    assert REFUSALS[line] in result.stderr
    assert not result.folder.exists()


def test_bad_input_and_an_existing_output_have_their_own_statuses(hadoop, local):
    assert "-input is missing" in hadoop("-mapper cat", status=3).stderr
    assert (
        "hdfs://namenode.invalid/x" in hadoop("-input hdfs://namenode.invalid/x", status=2).stderr
    )
    assert "absent*" in hadoop("-input absent*", "a\n", status=2).stderr
    kept = local.write("taken/kept", "kept")
    assert "with -output" in hadoop("-output taken", "a\n", status=4).stderr
    assert kept.read_text() == "kept"


def test_help(local):
    assert b"-numReduceTasks N" in local.sshmr("streaming", "-help").stdout


def test_an_interrupted_job_exits_with_6_and_resumes_under_the_same_rules(local):
    started, go = local.folder / "started", local.folder / "go"
    mapper = f"sh -c 'touch {started}; test -e {go} || sleep 600; cat'"
    local.write("in", "b\na\n")
    job = local.spawn(
        *("streaming", "-input", "in", "-output", "out", "-mapper", mapper),
        *("-D", "mapred.output.compress=true"),
    )
    wait_for(started.exists, "the mapper to start")
    job.send_signal(signal.SIGINT)
    assert "sshmr resume" in local.finish(job, status=6).stderr
    go.touch()
    local.sshmr("resume")
    assert gzip.decompress((local.folder / "out/part-00000.gz").read_bytes()) == b"a\t\nb\t\n"


def test_each_host_reads_its_own_files_under_python_3_8(hadoop, make_site, local):
    site = make_site(2, settings={"python": oldest_and_newest()[0]})
    site.put(0, "text", "a b a\n")
    site.put(1, "text", "b c a\n")
    local.write("map.awk", '{ for (i = 1; i <= NF; i++) print "LongValueSum:" $i "\\t1" }')
    result = hadoop(
        f"-input in -c {site.inventory} -files map.awk -mapper 'awk -f map.awk' -reducer aggregate"
        f" -numReduceTasks 2 {COMPARING} -D mapred.text.key.comparator.options=-r"
    )
    assert sorted(result.parts.values()) == [b"b\t2\n", b"c\t1\na\t3\n"]
    assert len({entry["host"] for entry in result.manifest["inputs"]}) == 2
    assert site.leftovers() == []


def test_files_that_hosts_share_are_read_once_or_refused(hadoop, make_site, local):
    site = make_site(2)
    shared = local.write("shared", "a\n")
    local.write("uploaded", "b\n")
    refused = hadoop(f"-c {site.inventory} -input {shared}", status=2)
    assert "--shared-input in place of -input" in refused.stderr
    result = hadoop(f"--shared-input {shared} --upload uploaded -c {site.inventory} -verbose")
    assert "m00000" in result.stderr
    assert result.data == b"a\t\nb\t\n"


def test_a_host_that_cannot_be_used_is_a_launch_error(hadoop, make_site):
    site = make_site(1, settings={"python": "/nowhere/python"})
    assert "/nowhere/python" in hadoop(f"-input in -c {site.inventory}", status=5).stderr
