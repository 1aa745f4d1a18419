import os
from types import SimpleNamespace

import pytest

from replique.runtime import host


def use_cgroup_files(monkeypatch, files):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["/proc/self/cgroup"] = "5:memory:/slurm/job/step\n4:cpu,cpuacct:/job\n0::/pod/job\n"
    monkeypatch.setattr(host, "_read", lambda path: files.get(str(path), ""))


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
    use_cgroup_files(monkeypatch, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.setattr(os, "environ", variables)
    assert host.available_cpus() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1000),
        ({"memory.max": "600\n"}, 600),
        ({"pod/job/memory.max": "max\n", "pod/memory.max": "400\n", "memory.max": "600\n"}, 400),
        ({"pod/job/memory.max": "500\n", "pod/job/memory.high": "300\n"}, 300),
        ({"pod/other/memory.max": "100\n"}, 1000),
        (
            {
                "pod/memory.max": "900\n",
                "pod/memory.current": "800\n",
                "pod/memory.stat": "anon 200\nactive_file 100\ninactive_file 500\n",
            },
            700,
        ),
        ({"pod/memory.high": "100\n", "pod/memory.current": "150\n"}, 0),
        (
            {
                "memory/slurm/job/step/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/slurm/job/memory.limit_in_bytes": "500\n",
                "memory/slurm/job/memory.usage_in_bytes": "300\n",
                "memory/slurm/job/memory.stat": "inactive_file 0\ntotal_inactive_file 250\n",
            },
            450,
        ),
    ],
)
def test_memory_is_the_least_that_any_cgroup_has_left(monkeypatch, files, expected):
    use_cgroup_files(monkeypatch, files)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert host.available_memory() == expected
