import pytest

from sshmr.worker.runtime.machine import cpu_quotas

SESSION = "user.slice/user-7.slice/session-2.scope"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        (f"0::/{SESSION}", {f"{SESSION}/cpu.max": "max 100000"}, []),
        (f"0::/{SESSION}", {"user.slice/user-7.slice/cpu.max": "250000 100000"}, [3]),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        (
            f"5:cpuset:/\n4:cpu,cpuacct:/{SESSION}\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/user.slice/cpu.cfs_quota_us": "200000",
                "cpu/user.slice/cpu.cfs_period_us": "100000",
            },
            [2],
        ),
    ],
    ids=["none", "systemd-user", "container", "version-1"],
)
def test_the_quota_of_every_enclosing_cgroup_counts(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(str(tmp_path / "membership"), str(tmp_path))) == quotas
