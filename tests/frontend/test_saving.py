"""`save` and `load`."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, CheckpointError, DeviceMesh, Stored, Strided
from fuser_dist.frontend import saving
from fuser_dist.testing import run_ranks
from tests.support import BF16, ROOT, mesh_of

RNG = np.random.default_rng(0)
Pair = namedtuple("Pair", "first second")
ARRAYS = {
    "matrix": RNG.normal(size=(12, 7)).astype(np.float32),
    "half": RNG.normal(size=(6, 10)).astype(BF16),
    "byte": RNG.normal(size=(3, 4)).astype(ml_dtypes.float8_e4m3fn),
    "mask": RNG.normal(size=(2, 5)) > 0,
    "empty": np.zeros((0, 3)),
}
PLAIN = {"none": None, "ü/name": "text", 3: [True, 2**70, -0.5]}
LAYOUTS = [
    (mesh_of(2, 2), ("x", "y")),
    (mesh_of(3), (None, Stored("x"))),
    (DeviceMesh([4, 1]), (Strided("x", 1, 1), None)),
    (mesh_of(2), None),
]


def tree_on(mesh, spec, array=fuser.shard):
    arrays = {name: array(a, mesh, spec) for name, a in ARRAYS.items()}
    arrays["fused"] = array(ARRAYS["matrix"], mesh, (Strided("x", (8, 4), (2, 1)), None))
    return Pair(arrays, [array(np.int64(7), mesh, None), np.arange(3), PLAIN])


def abstract(array, mesh, spec):
    return ArraySpec(array.shape, array.dtype, mesh, spec)


def same_bits(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(got, fuser.ShardedArray):
        assert (got.mesh, got.spec) == (wanted.mesh, wanted.spec)
        got, wanted = got.gather(), wanted.gather()
    if isinstance(got, np.ndarray):
        got, wanted = ((a.shape, a.dtype, a.tobytes()) for a in (got, wanted))
    assert got == wanted


@pytest.mark.parametrize("i", range(len(LAYOUTS)))
def test_any_layout_loads_on_any_other(tmp_path, monkeypatch, i):
    monkeypatch.setattr(saving, "_SLAB_BYTES", 40)
    monkeypatch.setattr(saving, "_FILE_BYTES", 100)
    run_ranks(LAYOUTS[i][0].last_rank + 1, lambda: fuser.save(tree_on(*LAYOUTS[i]), tmp_path))

    def check(*layout):
        loaded = fuser.load(tmp_path, tree_on(*layout, abstract))
        assert type(loaded) is Pair
        fuser.tree_map(same_bits, loaded, tree_on(*layout))

    for layout in LAYOUTS:
        run_ranks(layout[0].last_rank + 1, lambda layout=layout: check(*layout))


def parts(folder):
    return sorted(folder.glob("*/*.safetensors"))


def test_replicas_are_written_once_and_share_the_work(tmp_path):
    run_ranks(4, lambda: fuser.save([fuser.shard(np.ones(10**4), mesh_of(4))] * 8, tmp_path))
    assert [path.stat().st_size // 80000 for path in parts(tmp_path)] == [2] * 4


def test_a_rank_reads_only_its_own_part(tmp_path, on_the_host):
    fuser.save(np.ones((4096, 1024), np.float32), tmp_path)
    with fuser.testing.as_rank(3, 8):
        tracemalloc.start()
        part = fuser.load(tmp_path, ArraySpec((4096, 1024), np.float32, mesh_of(8), (None, "x")))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert part.local.all() and peak < 5 << 20  # its own 2 MiB of 16, and two slabs


def value(n):
    return {"w": fuser.shard(np.full(6, n), mesh_of(fuser.world().size), ("x",)), "n": n}


def saved_value(folder):
    loaded = fuser.load(folder, value(0))
    assert loaded["w"].gather().tolist() == [loaded["n"]] * 6
    return loaded["n"]


def test_without_waiting(tmp_path, monkeypatch):
    go, write = threading.Event(), saving.save_file
    monkeypatch.setattr(saving, "save_file", lambda *args: go.wait(30) and write(*args))

    def on_rank():
        tree = value(1)
        handle = fuser.save(tree, tmp_path, wait=False)
        tree["w"].local[...] = -1
        assert not (tmp_path / "index.json").exists()
        fuser.world().barrier()
        go.set()
        handle._thread.join()
        fuser.world().barrier()
        assert (tmp_path / "index.json").exists()  # though nobody has waited
        assert saved_value(tmp_path) == 1
        handles = [fuser.save(value(n), tmp_path, wait=False) for n in (2, 3)]
        for own in (*handles[::-1], handle):
            own.wait()
        assert saved_value(tmp_path) == 3

    run_ranks(3, on_rank)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("wait", [True, False])
def test_a_full_disk_on_one_rank_keeps_the_last_checkpoint(tmp_path, monkeypatch, wait):
    run_ranks(3, lambda: fuser.save(value(1), tmp_path))
    before, write = parts(tmp_path), saving.save_file

    def full(tensors, path):
        write(tensors, path)
        if path.name.startswith("rank-1"):
            raise OSError(errno.ENOSPC, "No space left on device")

    def on_rank():
        with pytest.raises(CheckpointError, match=r"on rank 1: .*No space left"):
            fuser.save(value(2), tmp_path, wait).wait()
        assert saved_value(tmp_path) == 1

    monkeypatch.setattr(saving, "save_file", full)
    run_ranks(3, on_rank)
    assert parts(tmp_path) == before


KILLED = """
import os, shutil, signal, sys
import numpy as np, fuser_dist as fuser
folder, flush = sys.argv[1], os.fsync
def copy_and_flush(descriptor):  # each copy is what a kill at that moment leaves
    shutil.copytree(folder, f"{folder}-{len(os.listdir(os.path.dirname(folder)))}")
    flush(descriptor)
os.fsync = copy_and_flush
fuser.save({"w": np.full(6, 2), "n": 2}, folder)
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
fuser.save({"w": np.full(6, 3), "n": 3}, folder)
"""


def test_a_kill_at_any_moment_leaves_one_whole_checkpoint(tmp_path):
    folder = tmp_path / "saved"
    fuser.save(value(1), folder)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FUSER_DIST_BACKEND": "cpu"}
    ended = subprocess.run([sys.executable, "-c", KILLED, folder], env=environment)
    assert ended.returncode == -signal.SIGKILL and saved_value(folder) == 2
    assert {saved_value(copy) for copy in tmp_path.glob("saved-*")} == {1, 2}
    for copy in tmp_path.iterdir():
        fuser.save(value(4), copy)
        assert saved_value(copy) == 4 and len(os.listdir(copy)) == 2


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    "harm, state",
    [
        (os.remove, "missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "damaged"),
        (flip_last_byte, "damaged"),
    ],
)
def test_every_rank_names_a_bad_part(tmp_path, harm, state):
    run_ranks(2, lambda: fuser.save(value(1), tmp_path))
    harm(path := parts(tmp_path)[1])

    def on_rank():
        with pytest.raises(
            CheckpointError, match=rf"{path.name}, which holds tree\['w'\], is {state}"
        ):
            saved_value(tmp_path)

    run_ranks(2, on_rank)


@pytest.mark.parametrize(
    "like, message",
    [
        (
            {"w": np.zeros(5, int), "n": 0},
            r"tree\['w'\] was saved as int64\[6\], but like has int64\[5\]",
        ),
        ({"w": np.zeros(6), "n": 0}, r"but like has float64\[6\]"),
        ({"w": 0, "n": 0}, "but like has 0"),
        ({"n": 0}, r"has tree\['w'\], which like lacks"),
        ({"w": np.zeros(6, int), "n": 0, "v": 0}, r"tree\['v'\], which the checkpoint lacks"),
    ],
)
def test_a_mismatch_is_named(tmp_path, like, message):
    fuser.save(value(1), tmp_path)
    with pytest.raises(CheckpointError, match=message):
        fuser.load(tmp_path, like)


def test_other_folders_are_left_alone(tmp_path):
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        saved_value(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"holds notes\.txt, and no checkpoint"):
        fuser.save(value(1), tmp_path)
    with pytest.raises(CheckpointError, match="File exists"):
        fuser.save(value(1), tmp_path / "notes.txt")
    with pytest.raises(CheckpointError, match=r"tree\[0\] is a DeviceMesh"):
        fuser.save([mesh_of(1)], tmp_path / "new")
    assert os.listdir(tmp_path) == ["notes.txt"]

    fuser.save(value(1), tmp_path / "new")
    path = tmp_path / "new" / "index.json"
    index = json.loads(path.read_text())
    for changed, message in (
        (index | {"version": 2}, "version 2, but this release reads 1"),
        (index | {"leaves": {}}, "damaged"),
        ({"title": "mine"}, "not the index of a checkpoint"),
    ):
        path.write_text(json.dumps(changed))
        for use in (saved_value, lambda folder: fuser.save(value(2), folder)):
            with pytest.raises(CheckpointError, match=message):
                use(path.parent)
    assert len(parts(path.parent)) == 1


def test_ranks_must_save_the_same_tree(tmp_path):
    with pytest.raises(fuser.RankError, match=r"disagree on tree\['n'\]"):
        run_ranks(2, lambda: fuser.save(value(fuser.world().rank), tmp_path))


@pytest.mark.mpi
def test_on_real_ranks(tmp_path):
    folder = fuser.world().allgather(tmp_path)[0] / "saved"
    fuser.save(value(1), folder)
    fuser.save(value(2), folder, wait=False).wait()
    assert saved_value(folder) == 2
