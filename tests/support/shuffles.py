"""A word count in which every host sends to every other, and how its bytes travelled."""

from collections import Counter


def deal_words(site):
    """Returns the right counts. Where sshmr has the choice, each pair's share repays a login."""
    counts, hosts = Counter(), len(site.cluster.servers)
    width = 0 if "shuffle: direct" in site.inventory.read_text() else 3500 * max(4, hosts)
    words = [f"word{number}".ljust(width, "x") for number in range(400)]
    for host in range(hosts):
        site.put(host, "words", "".join(f"{word}\n" for word in words[host:]))
        counts.update(words[host:])
    return {word: str(count) for word, count in counts.items()}


def count_words(site, *options):
    """Checks the answer, and returns the routes."""
    counts = deal_words(site)
    job = ("-i", "in", "--aggregate", "count", "--slots", 1)
    assert site.run(*job, *options).table == counts
    return routes(site.manifest())


def routes(manifest):
    """By pair of hosts: "direct", or why the relay was taken."""
    ways = {}
    for copy in manifest["transfers"]:
        if copy["route"] != "local":
            way = copy.get("reason", copy["route"])
            assert ways.setdefault((copy["from"], copy["to"]), way) == way
    return ways


def all_direct(names):
    return {(source, target): "direct" for source in names for target in names if source != target}


class HeldJob:
    """A job whose shuffle is over, and whose reducers wait to be let go."""

    def __init__(self, site, name="job", *options):
        self._site, self._gate = site, site.root / name
        self._gate.mkdir()
        wait = f"touch {self._gate}/$$; until [ -e {self._gate}.open ]; do sleep 0.1; done"
        job = ("-i", "in", "--slots", 1, "--reducer", f"{wait}; uniq -c", *options)
        self.process = site.spawn("run", *job)

    def is_held(self):
        assert self.process.poll() is None, self.process.communicate()
        return len(list(self._gate.iterdir())) >= len(self._site.cluster.servers)

    def finish(self):
        """Returns the counts."""
        self._gate.with_suffix(".open").touch()
        lines = self._site.finish(self.process).lines
        return {word: count for count, word in map(str.split, lines)}
