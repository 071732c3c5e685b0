"""MapReduce in a single loop. It shares no code with sshmr."""

import subprocess
from collections import defaultdict


def map_reduce(pairs, mapper, reducer):
    groups = defaultdict(list)
    for key, value in pairs:
        for new_key, new_value in mapper(key, value):
            groups[new_key].append(new_value)
    return [pair for key in sorted(groups) for pair in reducer(key, iter(groups[key]))]


def records(files):
    """(name, line) for each line of a mapping from names to text."""
    return [(name, line) for name, text in files.items() for line in text.splitlines()]


def run_job_file(source, files):
    job = {}
    exec(source, job)
    return map_reduce(records(files), job["mapper"], job["reducer"])


def run_commands(files, mapper, reducer):
    """The output's lines, sorted."""

    def shell(command, text):
        done = subprocess.run(["sh", "-c", command], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines(keepends=True)

    mapped = sorted(line for text in files.values() for line in shell(mapper, text))
    return sorted(line.rstrip("\n") for line in shell(reducer, "".join(mapped)))
