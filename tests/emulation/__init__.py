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

from fuser_dist.ir.target import Target
from fuser_dist.ops.attention_op import Attention
from fuser_dist.runtime.cpu import CpuBackend, CpuExecutable
from fuser_dist.runtime.kernel_arguments import bind

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-w", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-pipe"]
MOST_WORKERS = 3  # so that a persistent block walks several rows
_building = threading.Lock()


def _built(source, *options):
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


def _read(*names):
    return "".join((HERE / name).read_text() for name in names)


@cache
def _program(source, name):
    tiles = "struct alignas(64) TensorMap" in source
    fibers = _built(_read("fibers.cpp", *["tiles.h", "tiles.cpp"] * tiles), "-O2", "-c")
    entry = f"void enter_kernel(const char* words) {{ invoke({name}, words); }}"
    whole = _read("host.h", *["tiles.h"] * tiles) + source + entry
    return _built(whole, "-fsanitize=address", "--param=asan-stack=0", fibers)


def _regions(arrays):
    """The stretches of memory that the arrays touch, joined where they overlap."""
    regions = []
    for low, high in sorted(map(np.lib.array_utils.byte_bounds, arrays)):
        if regions and low < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], high)
        else:
            regions.append([low, high])
    return regions


class EmulatedExecutable(CpuExecutable):
    workers = 0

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

        arguments, pointers, maps = bind(kernel, self.workers, report)
        regions = _regions([*arrays, bad_index])

        def relative(inside, address):
            number = next(i for i, (low, high) in enumerate(regions) if low <= inside < high)
            return number, address - regions[number][0]

        words = [
            relative(word, word) if len(argument) == 2 and i == 0 else (-1, word)
            for argument in arguments
            for i, word in enumerate(argument)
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
            [_program(launch.source, launch.name)],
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
    patch.setattr(CpuBackend, "load", lambda *given: EmulatedExecutable(*given))
