"""Runs the `cuda` backend's plans on the host: generated source as it is, under AddressSanitizer,
the libraries' calls with NumPy, and an op's own `launch` on NumPy arrays.
`FUSER_DIST_EMULATE=1` does that for any test."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

from fuser_dist.codegen.launch import Peers, Report
from fuser_dist.codegen.peers import ARENA_BYTES, MOST_PEERS, PeerWords
from fuser_dist.ir.target import Target
from fuser_dist.ops.attention_op import Attention
from fuser_dist.plan.buffers import Role
from fuser_dist.plan.steps import Start
from fuser_dist.runtime.cpu import CpuBackend, CpuExecutable
from fuser_dist.runtime.kernel_arguments import bind

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-w", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-pipe"]
MOST_WORKERS = 3  # so that a persistent block walks several rows
_building = threading.Lock()


def built(source, *options):
    """Binaries are kept between runs, by what they are made from."""
    folder = Path(tempfile.gettempdir(), f"fuser-dist-emulation-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / hashlib.sha256(repr((source, options, FLAGS)).encode()).hexdigest()
    with _building:
        if not path.exists():
            draft = f"{path}.{os.getpid()}"
            command = ["g++", *FLAGS, "-x", "c++", "-", "-x", "none", *options, "-o", draft]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr[:3000]
            os.replace(draft, path)
    return str(path)


def read(*names):
    return "".join((HERE / name).read_text() for name in names)


@cache
def _program(source, name):
    tiles = "struct alignas(64) TensorMap" in source
    fibers = built(read("fibers.cpp", *["tiles.h", "tiles.cpp"] * tiles), "-O2", "-c")
    entry = f"void enter_kernel(const char* words) {{ invoke({name}, words); }}"
    peers = "struct Peers {" in source
    whole = read("host.h", *["tiles.h"] * tiles, *["peers.h"] * peers) + source + entry
    return built(whole, "-fsanitize=address", "--param=asan-stack=0", fibers)


def _regions(arrays):
    """The stretches of memory that the arrays touch, joined where they overlap."""
    regions = []
    for low, high in sorted(map(np.lib.array_utils.byte_bounds, arrays)):
        if regions and low < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], high)
        else:
            regions.append([low, high])
    return regions


class Arenas:
    """Each rank's peer memory is a file, which its kernels and those of the others map."""

    def __init__(self, backend):
        self.backend, self.file = backend, os.fdopen(os.memfd_create("arena"), "r+b")
        self.file.truncate(ARENA_BYTES)
        self.memory = np.memmap(self.file, np.uint8, "r+")
        self.base, self.abort = self.memory.ctypes.data, np.zeros(1, np.uint32)
        own, world = f"/proc/{os.getpid()}/fd/{self.file.fileno()}", backend.world
        self.paths = [own] if world.alone else world.allgather(own)

    def words(self, group):
        """An arena's address stands for its file: it is that file's number, from 1."""
        world = self.backend.world
        arenas = [1 + (not world.alone) * rank for rank in group]
        me, abort = group.index(world.rank), self.abort.ctypes.data
        return PeerWords(arenas, group, me, abort, world.alone, *self.backend.peer_links).words()


def _open_arenas(backend, node_ranks):
    backend.arenas = Arenas(backend)


class EmulatedExecutable(CpuExecutable):
    workers = 0

    def steps(self, addresses):
        """The kernels make the transfers through peer memory."""
        base = self.backend.arenas.base if self.plan.meets else 0
        for step, slots in self.plan.replay(addresses, base):
            if not (isinstance(step, Start) and step.transfer.meeting):
                yield step, slots

    def run_kernel(self, kernel, arrays):
        if kernel.launch is not None:
            return self._run_source(kernel, list(arrays))
        op = kernel.call
        assert op is not None, "the plan has no source to run"
        if not op.library:
            return op.launch(*arrays)
        if isinstance(op, Attention) and op.dropout_p:
            return self._run_dropping_attention(op, kernel, arrays)
        return super().run_kernel(kernel, arrays)

    def _run_dropping_attention(self, op, kernel, arrays):
        """Like cuDNN, it numbers its draws from the offset that follows the seed."""
        q, k, v, seed, offset, *rest = arrays[: len(kernel.reads)]
        rows = np.arange(q[..., 0].size).reshape(*q.shape[:3], 1) * k.shape[2] + offset
        q, k, v, *rest = (x.astype(np.float32) for x in (q, k, v, *rest))
        results = op.numpy(q, k, v, seed, 0, rows, np.arange(k.shape[2])[None, None, None], *rest)
        for array, result in zip(arrays[len(kernel.reads) :], results, strict=False):
            array[...] = result

    def _run_source(self, kernel, arrays):
        launch, bad_index, checks = kernel.launch, np.zeros(2, np.int64), []
        assert launch.shared_bytes <= self.backend.target.shared_bytes

        def report(node):
            checks.append(node)
            return [bad_index.ctypes.data, len(checks)]

        arenas = getattr(self.backend, "arenas", None)
        arguments, pointers, maps = bind(kernel, self.workers, report, arenas and arenas.words)
        pairs = zip(arrays, kernel.places, strict=True)
        meets = any(isinstance(argument, Peers) for argument in launch.arguments)
        own = [array for array, place in pairs if not meets or place.buffer.role is not Role.PEER]
        regions = _regions([*own, bad_index, *([arenas.abort] if meets else [])])
        files = arenas.paths if meets else []

        def relative(inside, address):
            if meets and 0 <= inside - arenas.base < ARENA_BYTES:
                rank = 0 if len(files) == 1 else self.backend.world.rank
                return len(regions) + rank, address - arenas.base
            number = next(i for i, (low, high) in enumerate(regions) if low <= inside < high)
            return number, address - regions[number][0]

        def placed(argument, i, word):
            if isinstance(argument, Peers) and i < MOST_PEERS and word:
                return len(regions) + word - 1, 0
            address = {Report: 0, Peers: 2 * MOST_PEERS + 1}.get(type(argument))
            return relative(word, word) if i == address else (-1, word)

        words = [
            placed(argument, i, word)
            for argument, own in zip(launch.arguments, arguments, strict=True)
            for i, word in enumerate(own)
        ]
        for word, (place, offset) in pointers + [(word, own.start) for word, own in maps]:
            first, skipped = arrays[place].ctypes.data, kernel.places[place].layout.offset
            words[word] = relative(first, first - skipped * arrays[place].itemsize + offset)
        self.workers = launch.grid[0] // launch.cluster
        if launch.persistent:
            self.workers = min(self.workers, MOST_WORKERS)

        def numbers(*values):
            return np.array(values, np.int64).tobytes()

        shape = self.workers * launch.cluster, launch.grid[1], *launch.block, launch.cluster
        message = [numbers(*shape, launch.shared_bytes, len(regions))]
        for low, high in regions:
            message += [numbers(low % 16, high - low), ctypes.string_at(low, high - low)]
        done = subprocess.run(
            [_program(launch.source, launch.name), *files],
            input=b"".join([*message, numbers(len(words)), numbers(*words)]),
            capture_output=True,
            env={"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"},
        )
        assert done.returncode == 0, done.stderr.decode()[:2000]
        at = 0
        for low, high in regions:
            if done.stdout[at : at + high - low] != ctypes.string_at(low, high - low):
                ctypes.memmove(low, done.stdout[at : at + high - low], high - low)
            at += high - low
        if bad_index[0]:
            node = checks[bad_index[0] - 1]
            raise node.op.error(bad_index[1], node.line)


def emulate(patch, target=None):
    """Makes the `cpu` backend load and run `cuda` plans, through a pytest MonkeyPatch."""
    target = target or Target("cuda")
    # A property hides the target that each backend gives itself, which outlasts the patch.
    fixed = property(lambda _: target, lambda backend, own: vars(backend).update(target=own))
    patch.setattr(CpuBackend, "target", fixed, raising=False)
    patch.setattr(CpuBackend, "open_peers", _open_arenas)
    patch.setattr(CpuBackend, "load", lambda *given: EmulatedExecutable(*given))
