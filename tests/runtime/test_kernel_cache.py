import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuser_dist.runtime import kernel_cache
from fuser_dist.runtime.kernel_cache import cached, folder
from tests.support import mpiexec


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_DIST_CACHE", str(tmp_path / "a cache"))


def test_an_entry_is_built_once_and_is_private():
    assert cached(["a", "b"], lambda: b"first") == b"first"
    assert cached(["a", "b"], lambda: b"second") == b"first"
    assert cached(["ab"], lambda: b"third") == b"third"
    assert {path.stat().st_mode & 0o077 for path in [folder(), *folder().iterdir()]} == {0}


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:10], lambda b: b[:-1], lambda b: b[:-1] + b"?"]
)
def test_a_damaged_entry_is_rebuilt(damage):
    cached(["key"], lambda: b"old")
    (entry,) = folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(["key"], lambda: b"new") == b"new"
    assert cached(["key"], lambda: b"newer") == b"new"


def test_a_folder_that_others_can_write_is_not_trusted():
    cached(["key"], lambda: b"old")
    folder().chmod(0o777)
    assert cached(["key"], lambda: b"new") == b"new"


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike a mode, this also stops root
    monkeypatch.setenv("FUSER_DIST_CACHE", str(tmp_path / "file" / "cache"))
    assert [cached(["key"], lambda v=v: v) for v in (b"1", b"2")] == [b"1", b"2"]


def test_a_failed_build_leaves_nothing():
    def fail():
        raise OSError("no compiler")

    with pytest.raises(OSError, match="no compiler"):
        cached(["key"], fail)
    assert cached(["key"], lambda: b"fine") == b"fine"


def test_the_size_is_bounded_and_what_is_used_stays(monkeypatch):
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 10_000)
    cached(["kept"], lambda: b"kept")
    for i in range(40):
        for entry in folder().iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        assert cached(["kept"], lambda: b"rebuilt") == b"kept"
        cached([str(i)], lambda: bytes(1000))
        assert sum(entry.stat().st_size for entry in folder().iterdir()) <= 10_000


def test_threads_build_an_entry_once():
    builds = []

    def build():
        builds.append(time.sleep(0.05))
        return b"kernel"

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached(["key"], build), range(8))) == {b"kernel"}
    assert len(builds) == 1


def test_eight_ranks_race_on_an_empty_folder():
    program = """
import fuser_dist
from fuser_dist.runtime.kernel_cache import cached
fuser_dist.world().barrier()
for i in [*range(50)] * 2:
    assert cached([str(i)], lambda: bytes([i]) * 100_000) == bytes([i]) * 100_000
"""
    job = mpiexec(8, "-c", program, env={"FUSER_DIST_BACKEND": "cpu"})
    assert job.returncode == 0, job.stderr
    assert len(list(folder().iterdir())) == 50
