import os

import pytest

from replique.runtime import host


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({}, {}, 16),
        ({}, {"SLURM_CPUS_PER_TASK": "3", "SLURM_CPUS_ON_NODE": "12"}, 3),
        ({}, {"SLURM_CPUS_ON_NODE": "64"}, 16),
        ({}, {"SLURM_CPUS_PER_TASK": "many"}, 16),
        ({"pod/job/cpu.max": "max 100000", "pod/cpu.max": "450000 100000"}, {}, 4),
        ({"cpu.max": "50000 100000"}, {}, 1),
        ({"cpu/job/cpu.cfs_quota_us": "200000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, {}, 2),
        ({"cpu/job/cpu.cfs_quota_us": "-1\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, {}, 16),
    ],
)
def test_cpus_are_the_least_of_all_limits(monkeypatch, files, variables, expected):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["/proc/self/cgroup"] = "5:memory:/other\n4:cpu,cpuacct:/job\n0::/pod/job\n"
    monkeypatch.setattr(host, "_read", lambda path: files.get(str(path), ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.setattr(os, "environ", variables)
    assert host.available_cpus() == expected
