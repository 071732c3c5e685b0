"""Prints matching lines: sshmr run examples/grep.py -i 'logs/*' --env PATTERN=' 50[0-9] '"""

import os
import re

import sshmr

PATTERN = re.compile(os.environ["PATTERN"])


def matching(path, line):
    if PATTERN.search(line):
        yield os.path.basename(path), line


steps = [sshmr.Step(mapper=matching, reducers=0)]
