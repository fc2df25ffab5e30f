"""What one rank alone has, or how fast it is, changes no collective and no result."""

from tests.collectives.launchers import ON_ANY_GPU, each_launcher

_WITH_OWN_HASH_SEED = """
import os, sys
rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
own = {"PYTHONHASHSEED": str(int(rank) + 1), "FUSER_DIST_CACHE": os.path.join(sys.argv[2], rank)}
os.execve(sys.executable, [sys.executable, "-c", sys.argv[1]], os.environ | own)
"""

_BLOCK = """
import numpy as np
import fuser_dist as fuser
from fuser_dist.models.block import SIZES, abstract_inputs, block, random_like, random_parameters

world, config = fuser.world(), SIZES["tiny"]
assert len(set(world.allgather(hash("x")))) == 4
like = abstract_inputs(config, fuser.DeviceMesh([[0, 1], [2, 3]]), "sp", 2, np.float32)
x, parameters = random_like(like[0], 1), random_parameters(like[1])
step, results = fuser.jit(block, static_argnames="config"), []
for plan in fuser.vjp_plans(step, *like, 0, config):
    assert plan.collectives and len(set(world.allgather(repr(plan.collectives)))) == 1
for _ in range(2):
    y, pullback = fuser.vjp(step, x, parameters, 0, config)
    results.append(pullback(y)[0].gather())
    if world.rank > 0:  # only rank 0 stays warm
        step = fuser.jit(block, static_argnames="config")
assert np.array_equal(*results)
"""

_ROUNDS = """
import contextlib, time
import numpy as np
import fuser_dist as fuser
from fuser_dist import ops

rank, mesh, rng = fuser.world().rank, fuser.DeviceMesh(range(3)), np.random.default_rng(0)
x, w = rng.integers(-3, 4, (2, 96, 96)).astype(np.float32)
product = fuser.jit(lambda x, w, i: ops.reshard(x + i, None) @ w, overlap=2)
sharded = fuser.shard(x, mesh, ("x", None)), fuser.shard(w, mesh, (None, "x"))
add = fuser.jit(lambda total, y, i: total + ops.abs(y) * (i % 3 + 1))
stream = contextlib.nullcontext()
if not isinstance(sharded[0].local, np.ndarray):
    import cupy

    fuser.synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
with stream:
    total = fuser.shard(np.zeros((96, 96)), mesh, (None, "x"))
    for i in range(200):
        time.sleep(0.01 * (rank == 2 and i % 10 == 0))
        total = add(total, product(*sharded, i), i)
    wanted = sum(np.abs((x.astype(float) + i) @ w) * (i % 3 + 1) for i in range(200))
    assert np.array_equal(total.gather(), wanted)
    for i in range(5):  # on a GPU these are still queued at the exit
        product(*sharded, i)
"""


@each_launcher
def test_hash_seeds_and_warm_caches_change_nothing(launcher, tmp_path):
    status, output = launcher.run(4, "-c", _WITH_OWN_HASH_SEED, _BLOCK, tmp_path)
    assert status == 0, output


@each_launcher
def test_no_buffer_is_reused_in_flight_and_nothing_needs_closing(launcher):
    status, output = launcher.run(3, "-c", _ROUNDS, **ON_ANY_GPU)
    assert status == 0, output
