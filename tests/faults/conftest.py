import pytest

from tests.faults.gates import JOB, STAGES, Gates, answer, make_files, wait_for_no_processes


class Rig:
    """Two hosts with three files each. Faults strike the second, the victim."""

    def __init__(self, site):
        self.site = site
        self.other, self.victim = site.cluster.servers
        self.other_gates, self.gates = map(Gates, site.cluster.servers)
        self.files = make_files()
        self.paths = [site.put(n % 2, *file) for n, file in enumerate(self.files.items())]

    def start(self, *options, hold=STAGES, source=("-i", "in")):
        self.gates.close(*hold)
        return self.site.spawn("run", *source, *JOB, *options)

    def finish(self, process):
        """The job must give the oracle's answer and leave nothing behind."""
        outcome = self.site.finish(process)
        assert sorted(outcome.lines) == answer(self.files)
        assert self.site.leftovers() == []
        wait_for_no_processes(self.site)
        return outcome


@pytest.fixture
def rig(make_site):
    yield (rig := Rig(make_site(2, {"shuffle": "direct"})))
    for gates in rig.gates, rig.other_gates:  # an scp that is held would outlive its sshd
        gates.open(*STAGES)
