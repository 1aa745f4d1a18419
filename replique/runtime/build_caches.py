"""Where a job keeps compiled kernels.

Left alone, Triton, numba, FlashInfer and the CUDA driver write under the home folder, which on a
cluster is shared by every job, often read-only, and on a file system whose locks cannot be trusted.
"""

import atexit
import contextlib
import fcntl
import logging
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
from pathlib import Path

from replique.runtime.host import file_system

logger = logging.getLogger(__name__)

_CACHE_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "NUMBA_CACHE_DIR": "numba",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",  # Unused, but importing transformers creates it.
}
_SCRATCH_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka")
_ROOM_BYTES = 256 << 20
_NEW_FOLDER_SECONDS = 60

_lock = threading.Lock()
_private_folder: Path | None = None


def use_build_caches(private: bool = False) -> None:
    """Send build caches to a node-local folder, for this process and those that it starts.

    The folder is shared by the user's processes. A cache whose variable is already set keeps its
    folder, if that is writable. With `private`, all go to a folder that is removed at exit.
    """
    global _private_folder
    with _lock:
        unset = [name for name in _CACHE_FOLDERS if private or not _is_set_and_usable(name)]
        if not unset:
            return
        folder = None if private else _shared_folder()
        if folder is None:
            folder = _private_folder = _private_folder or _new_private_folder()
        if folder is None:
            return  # Nowhere is writable. The CPU kernels then compile in memory.
        for name in unset:
            os.environ[name] = str(folder / _CACHE_FOLDERS[name])
        if numba_config := sys.modules.get("numba.core.config"):
            numba_config.reload_config()


def _is_set_and_usable(variable: str) -> bool:
    if not os.environ.get(variable):
        return False
    folder = Path(os.environ[variable]).absolute()
    if folder.parent.name.startswith(f"replique-{os.getuid()}"):
        return True
    with contextlib.suppress(OSError):
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if nearest.is_dir() and os.access(nearest, os.W_OK) and _has_room(nearest):
            return True
    logger.warning("%s=%s is read-only or full, so it is not used.", variable, folder)
    return False


def _has_room(folder: Path) -> bool:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize >= _ROOM_BYTES


def _shared_folder() -> Path | None:
    for scratch in _scratch_folders():
        folder = scratch / f"replique-{os.getuid()}"
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if _is_private(folder):
                return folder
    return None


def _is_private(folder: Path) -> bool:
    """Cached code is executed, so no other user may be able to write to its folder."""
    status = folder.lstat()
    return (
        stat.S_ISDIR(status.st_mode)
        and status.st_uid == os.getuid()
        and status.st_mode & 0o722 == 0o700
    )


def _new_private_folder() -> Path | None:
    prefix = f"replique-{os.getuid()}-private-"
    for scratch in _scratch_folders():
        with contextlib.suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=scratch))
            atexit.register(_remove_if_creator, folder, os.getpid())
            with contextlib.suppress(OSError):
                # Held until the process ends, however it ends.
                fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
                for other in scratch.glob(f"{prefix}*"):
                    _remove_if_abandoned(other)
            return folder
    return None


def _remove_if_creator(folder: Path, creator: int) -> None:
    if os.getpid() == creator:  # A forked child inherits exit handlers.
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    """Remove a killed job's folder. A new one is kept, as its owner may not have locked it yet."""
    with contextlib.suppress(OSError):
        if _is_private(folder) and time.time() - folder.stat().st_mtime > _NEW_FOLDER_SECONDS:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)


def _scratch_folders() -> list[Path]:
    """Temporary folders, best first: with room, on this node, and allowed to hold libraries."""
    drawbacks = {}
    for name in filter(None, (os.environ.get("TMPDIR"), *_SCRATCH_FOLDERS)):
        with contextlib.suppress(OSError):
            folder = Path(name).resolve()
            drawbacks[folder] = (
                not _has_room(folder),
                file_system(folder).startswith(_NETWORK_FILE_SYSTEMS),
                bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)),
            )
    return sorted(drawbacks, key=drawbacks.__getitem__)
