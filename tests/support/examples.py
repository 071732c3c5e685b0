"""Each example, with a little input and the lines that it must print."""

import shutil
import subprocess
from typing import NamedTuple

from tests.support.site import EXAMPLES
from tests.support.tiers import require


class Example(NamedTuple):
    source: str  # in examples/
    files: dict[str, str]
    expected: list[str]
    options: dict = {}  # noqa: RUF012 (as sshmr.run takes them)

    def job(self, folder):
        """The keyword arguments of sshmr.run, less the input."""
        if self.source.endswith(".py"):
            return {"job": EXAMPLES / self.source, **self.options}
        require("C", shutil.which("cc"), "install gcc")
        program = folder / self.source.removesuffix(".c")
        subprocess.run(["cc", "-O2", "-o", program, EXAMPLES / self.source], check=True)
        return {"file": program, "mapper": f"./{program.name}", **self.options}

    def arguments(self, folder):
        """The same for `sshmr run`."""
        options = self.job(folder)
        arguments = [options.pop("job")] if "job" in options else []
        for name, value in options.items():
            values = [f"{k}={v}" for k, v in value.items()] if name == "env" else [value]
            arguments += [word for each in values for word in (f"--{name}", each)]
        return arguments


def _request(client, clock, status, size):
    return f'{client} - - [17/May/2015:{clock} +0000] "GET / HTTP/1.1" {status} {size} "-" "curl"\n'


TEXTS = {"a.txt": "To be or not to be\n", "b.txt": "be quick\n\nor not\n"}
LOGS = {
    "access.log": _request("c1", "12:00:00", 200, 10) + _request("c2", "10:00:00", 503, "-"),
    "access.log.1": _request("c1", "10:20:00", 404, 5) + _request("c1", "10:00:00", 200, 7),
}
ROUTES = "origin,destination,count\nAAA,0E8,3\nAAA,BBB,4\nBBB,AAA,5\n"
AIRPORTS = 'iata,name\nAAA,"Alder, North"\nBBB,Birch\n0E8,Cedar\n'

ALL = [
    Example("wordcount.py", TEXTS, ["To\t1", "be\t3", "not\t2", "or\t2", "quick\t1", "to\t1"]),
    Example("grep.py", TEXTS, ["b.txt\tbe quick"], {"env": {"PATTERN": "^be"}}),
    Example(
        "inverted_index.py",
        {"a.txt": "Red fish\nred", "b.txt": "blue fish\n"},
        ['blue\t["b.txt"]', 'fish\t["a.txt", "b.txt"]', 'red\t["a.txt"]'],
    ),
    Example("log_report.py", {**LOGS, "noise": "?\n"}, ["200\t2\t17", "404\t1\t5", "503\t1\t0"]),
    Example("sessions.py", LOGS, ["c1\t2\t3", "c2\t1\t1"]),
    Example(
        "join.py",
        {"routes.csv": ROUTES, "airports.csv": AIRPORTS},
        ["AAA\tAlder, North\t0E8\t3", "AAA\tAlder, North\tBBB\t4", "BBB\tBirch\tAAA\t5"],
        {"format": "csv"},
    ),
    Example(  # the ranks are networkx's after ten iterations
        "pagerank.py",
        {"routes.csv": ROUTES},
        ["0E8\t0.303294397", "AAA\t0.393411207", "BBB\t0.303294397"],
        {"format": "csv"},
    ),
    Example(
        "total_sort.py",
        {"a": "10\tten\n-1\tless\n", "b": "9\tnine\n100\tmore\n"},
        ["-1\tless", "9\tnine", "10\tten", "100\tmore"],
    ),
    Example("line_lengths.c", TEXTS, ["0\t1", "18\t1", "6\t1", "8\t1"], {"aggregate": "count"}),
]
