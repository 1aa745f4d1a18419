"""What this host gives the job: CPUs, memory and file systems."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_cpus() -> int:
    """The CPUs this job was given: the least of its affinity, cgroup quota and Slurm allocation."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    limits += _cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if slurm.isdecimal():
        limits.append(int(slurm))
    return max(1, min(limits))


def available_memory() -> int:
    """Free bytes. A container's limit counts too, since the kernel reports the whole host's."""
    free: int = psutil.virtual_memory().available
    limit = _read(Path("/sys/fs/cgroup/memory.max")).strip()
    return min(free, int(limit)) if limit.isdecimal() else free


def file_system(folder: Path) -> str:
    """The type of the mount that holds the folder, such as `nfs`."""
    mounts = dict(line.split()[1:3] for line in _read(Path("/proc/self/mounts")).splitlines())
    return next((mounts[str(up)] for up in (folder, *folder.parents) if str(up) in mounts), "")


def _cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The quota, in whole CPUs, of our control group and of each one above it."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                fields = _read(root / level / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                fields = [_read(root / "cpu" / level / name).strip() for name in names]
            else:
                break
            if len(fields) == 2 and all(field.isdecimal() for field in fields):
                yield math.floor(int(fields[0]) / int(fields[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
