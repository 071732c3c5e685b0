"""Counts words: sshmr run examples/wordcount.py -i 'books/*.txt'"""

import re

WORD = re.compile(r"[^\W\d_]+")


def mapper(path, line):
    for word in WORD.findall(line):
        yield word, 1


def reducer(word, counts):
    yield word, sum(counts)


combiner = reducer
