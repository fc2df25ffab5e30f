"""Random histories of calls, donations, pullbacks, caught errors and dropped arrays.

Each array has a NumPy twin. It must equal that twin, or say that it was donated. On a GPU, each
step runs on a random stream, which may be kept busy first.
"""

import contextlib
import random

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.frontend.session import current_session
from fuser_dist.testing import run_ranks
from tests.support import BACKEND, mesh_of

SIZE, MODULUS = 6, 97
mix = fuser.jit(lambda a, b, n: (a + ops.flip(b) * n) % MODULUS)
advance = fuser.jit(lambda a, b: (a + b + 1) % MODULUS, donate_argnames="a")
product = fuser.jit(lambda a, b: a * b)
pick = fuser.jit(lambda a, ids: ops.reshard(ops.take(a, ids), ("x",)))


class History:
    def __init__(self, seed):
        self.rng, self.mesh = random.Random(seed), mesh_of(fuser.world().size)
        self.arrays, self.pullbacks, self.donated = [], [], []
        self.streams = [contextlib.nullcontext()]
        if BACKEND == "cuda":
            import cupy

            self.streams += [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    def step(self):
        moves = [
            self.make,
            self.call,
            self.call,
            self.donate,
            self.donate_plain,
            self.differentiate,
        ]
        moves += [self.pull_back, self.fail, self.drop, self.read, self.misuse]
        with self.rng.choice(self.streams) as stream:
            if self.rng.random() < 0.3 and stream is not None:
                current_session().backend._occupier(stream.ptr, 2, 0.003)
            (self.rng.choice(moves) if len(self.arrays) > 1 else self.make)()

    def data(self):
        return np.float32([self.rng.randrange(MODULUS) for _ in range(SIZE)])

    def sharded(self, data):
        return fuser.shard(data, self.mesh, ("x",))

    def two(self):
        return self.rng.sample(self.arrays, 2)

    def make(self):
        self.arrays.append((self.sharded(data := self.data()), data))

    def call(self):
        ((a, x), (b, y)), n = self.two(), self.rng.randrange(5)
        self.arrays.append((mix(a, b, n), (x + y[::-1] * n) % MODULUS))

    def donate(self):
        (a, x), (b, y) = self.two()
        self.arrays = [pair for pair in self.arrays if pair[0] is not a]
        self.arrays.append((advance(a, b), (x + y + 1) % MODULUS))
        self.donated.append(a)

    def donate_plain(self):
        plain = self.data()
        wanted = plain.copy()
        for b, y in self.two():
            result = advance(plain, b)
            self.arrays.append((self.placed(result), (wanted + y + 1) % MODULUS))

    def placed(self, array):
        return pick(array if array.spec[0] else self.sharded(array.gather()), np.arange(SIZE))

    def differentiate(self):
        (a, x), (b, y) = self.two()
        self.pullbacks.append((fuser.vjp(product, a, b)[1], (y, x)))

    def pull_back(self):
        if self.pullbacks:
            (pullback, slopes), (g, z) = self.rng.choice(self.pullbacks), self.two()[0]
            if any(read.storage.donated_at for read in pullback.reads):
                with pytest.raises(fuser.TraceError, match="was donated"):
                    pullback(g)
                return
            for grad, slope in zip(pullback(g), slopes, strict=True):
                np.testing.assert_array_equal(grad.gather(), z * slope)

    def fail(self):
        ids = np.arange(SIZE)
        ids[self.rng.randrange(SIZE)] = SIZE
        with pytest.raises(fuser.ShapeError, match="out of range"):
            pick(self.two()[0][0], self.sharded(ids)).gather()

    def misuse(self):
        a = self.two()[0][0]
        with pytest.raises(fuser.TraceError, match=r"was donated|share memory"):
            advance(a, self.rng.choice([a, *self.donated]))

    def drop(self):
        for own in (self.arrays, self.pullbacks):
            if own:
                del own[self.rng.randrange(len(own))]

    def read(self):
        array, twin = self.two()[0]
        np.testing.assert_array_equal(array.gather(), twin)


def live(seeds):
    for seed in seeds:
        history = History(seed)
        for _ in range(60):
            history.step()
        for array, twin in history.arrays:
            np.testing.assert_array_equal(array.gather(), twin, f"seed {seed}")


@pytest.mark.parametrize("ranks", [1, 2])
def test_histories(ranks):
    run_ranks(ranks, lambda: live(range(10)))


@pytest.mark.mpi
def test_histories_on_real_ranks():
    live(range(10, 12))
