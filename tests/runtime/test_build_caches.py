import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from replique.runtime import build_caches, host

VARIABLES = ["TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH"]
SHARED = f"replique-{os.getuid()}"
JOB = """
import os, sys
from replique.runtime.build_caches import use_build_caches
use_build_caches(private=True)
print(os.path.dirname(os.environ["NUMBA_CACHE_DIR"]), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Two temporary folders, the only ones there are, and an environment that places no cache."""
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    monkeypatch.setattr(os, "environ", {"TMPDIR": str(first), "HOME": str(tmp_path / "absent")})
    monkeypatch.setattr(build_caches, "_SCRATCH_FOLDERS", (str(second),))
    monkeypatch.setattr(build_caches, "_private_folder", None)
    monkeypatch.delitem(sys.modules, "numba.core.config", raising=False)
    return first, second


def chosen():
    (folder,) = {Path(os.environ[name]).parent for name in VARIABLES}
    return folder


def test_caches_go_to_one_folder_of_the_users_own(scratch):
    build_caches.use_build_caches()
    build_caches.use_build_caches()
    assert chosen() == scratch[0] / SHARED
    assert chosen().stat().st_mode & 0o777 == 0o700
    assert not Path(os.environ["HOME"]).exists()


def test_the_users_own_choice_stands_unless_caches_are_private(scratch):
    mine = os.environ["TRITON_CACHE_DIR"] = str(scratch[1] / "mine")
    build_caches.use_build_caches()
    assert os.environ["TRITON_CACHE_DIR"] == mine
    build_caches.use_build_caches(private=True)
    private = chosen()
    assert "private" in private.name
    for again in (True, False):
        build_caches.use_build_caches(again)
        assert chosen() == private


def test_the_users_own_choice_is_left_if_it_cannot_be_written(scratch, caplog):
    os.environ["TRITON_CACHE_DIR"] = f"{os.devnull}/triton"
    build_caches.use_build_caches()
    assert chosen() == scratch[0] / SHARED
    assert "TRITON_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("fault", ["open", "link", "file"])
def test_a_folder_that_others_could_have_filled_is_avoided(scratch, fault):
    folder = scratch[0] / SHARED
    if fault == "open":
        folder.mkdir()
        folder.chmod(0o777)
    elif fault == "link":
        folder.with_name("target").mkdir(mode=0o700)
        folder.symlink_to("target")
    else:
        folder.touch()
    build_caches.use_build_caches()
    assert chosen() == scratch[1] / SHARED


def test_another_users_folders_are_avoided(scratch, monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    build_caches.use_build_caches()
    assert "private" in chosen().name


@pytest.mark.parametrize("fault", ["full", "network", "absent"])
def test_a_bad_disk_is_passed_over(scratch, monkeypatch, fault):
    first, statvfs = scratch[0], os.statvfs
    full = SimpleNamespace(f_bavail=0, f_frsize=4096, f_flag=0)
    if fault == "full":
        monkeypatch.setattr(os, "statvfs", lambda path: full if path == first else statvfs(path))
    elif fault == "network":
        mounts = f"/dev/sda / ext4 rw 0 0\nserver:/export {first} nfs4 rw 0 0\n"
        monkeypatch.setattr(host, "_read", lambda path: mounts)
    else:
        first.rmdir()
    build_caches.use_build_caches()
    assert chosen() == scratch[1] / SHARED


def test_having_nowhere_to_write_is_survived(scratch):
    for folder in scratch:
        folder.rmdir()
    build_caches.use_build_caches(private=True)
    assert not os.environ.keys() & VARIABLES


def test_private_folders_go_at_exit_or_after_a_kill_but_never_while_in_use(tmp_path):
    def start():
        job = subprocess.Popen(
            [sys.executable, "-c", JOB],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "TMPDIR": str(tmp_path)},
        )
        folder = Path(job.stdout.readline().strip())
        os.utime(folder, (0, 0))
        return job, folder

    (living, in_use), (killed, abandoned) = start(), start()
    killed.kill()
    killed.communicate()
    assert abandoned.exists()
    start()[0].communicate()
    assert list(tmp_path.iterdir()) == [in_use]
    living.communicate()
    assert not list(tmp_path.iterdir())
