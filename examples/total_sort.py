"""Sorts lines by the number that starts them: sshmr run examples/total_sort.py -i data -o sorted

The parts then join in order. To sort by bytes, `--total-order` needs no job file.
"""

import sshmr


def by_number(path, line):
    number, _, rest = line.partition("\t")
    yield int(number), rest


steps = [sshmr.Step(by_number, total_order=True)]
