"""What this host gives the job: CPUs, memory and file systems."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMORY_FILES = {
    1: (
        ["memory.limit_in_bytes"],
        "memory.usage_in_bytes",
        ["total_active_file", "total_inactive_file"],
    ),
    2: (["memory.max", "memory.high"], "memory.current", ["active_file", "inactive_file"]),
}
"""For each cgroup version: the limits, the usage, and the page cache's keys in `memory.stat`."""


def available_cpus() -> int:
    """The CPUs this job was given: the least of its affinity, cgroup quota and Slurm allocation."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    limits += _cpu_quotas()
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if slurm.isdecimal():
        limits.append(int(slurm))
    return max(1, min(limits))


def available_memory() -> int:
    """The bytes this job may still take: the least of the host's and of its cgroups' limits."""
    return min([psutil.virtual_memory().available, *_memory_headroom()])


def file_system(folder: Path) -> str:
    """The type of the mount that holds the folder, such as `nfs`."""
    mounts = dict(line.split()[1:3] for line in _read(Path("/proc/self/mounts")).splitlines())
    return next((mounts[str(up)] for up in (folder, *folder.parents) if str(up) in mounts), "")


def _cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of our cgroup and of each ancestor. Any of them may set a limit."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, root = (1, _CGROUP_ROOT / controller) if controllers else (2, _CGROUP_ROOT)
            group = Path(path.lstrip("/"))
            yield from ((version, root / level) for level in (group, *group.parents))


def _cpu_quotas() -> Iterator[int]:
    """In whole CPUs."""
    for version, folder in _cgroups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        fields = [field for name in names for field in _read(folder / name).split()]
        if len(fields) == 2 and all(field.isdecimal() for field in fields):
            yield int(fields[0]) // int(fields[1])


def _memory_headroom() -> Iterator[int]:
    """Each limit, less what its cgroup uses. The page cache counts as free, as it is reclaimed."""
    for version, folder in _cgroups("memory"):
        limit_files, usage_file, cache_keys = _MEMORY_FILES[version]
        stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        used = int(_read(folder / usage_file) or 0) - sum(int(stat.get(k, 0)) for k in cache_keys)
        for name in limit_files:
            if (limit := _read(folder / name).strip()).isdecimal():
                yield max(int(limit) - max(used, 0), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
