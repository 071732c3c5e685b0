"""Lists the files in which each word occurs: sshmr run examples/inverted_index.py -i books"""

import os
import re


def mapper(path, line):
    for word in re.findall(r"\w+", line.lower()):
        yield word, os.path.basename(path)


def combiner(word, names):
    for name in set(names):
        yield word, name


def reducer(word, names):
    yield word, sorted(set(names))
