from dataclasses import replace

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist.models.block import SIZES, abstract_inputs, block
from fuser_dist.testing import run_ranks
from tests.models.block_oracle import PLAIN, block_data, check_block, run_block
from tests.support import BF16, assert_close, kinds, mesh_of

DROPPING = replace(PLAIN, residual_dropout=0.3)
both_ways = pytest.mark.parametrize("parallel", ["tp", "sp"])
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["float32", "bfloat16"])


@both_ways
@both_dtypes
@pytest.mark.parametrize("shape", [(1,), (2,), (4,), (2, 2), (5,)], ids=str)
@pytest.mark.parametrize("config", [PLAIN, DROPPING], ids=["plain", "dropout"])
def test_output_and_gradients_match_pytorch(shape, parallel, dtype, config):
    mesh = mesh_of(*shape)
    run_ranks(mesh.size, lambda: check_block(mesh, parallel, dtype, config))


@pytest.mark.mpi
@both_ways
@both_dtypes
def test_real_ranks_match_pytorch(parallel, dtype):
    size = fuser.world().size
    config = replace(PLAIN, hidden=128, heads=8)
    check_block(mesh_of(size), parallel, dtype, config)
    if size % 2 == 0:
        check_block(mesh_of(2, size // 2), parallel, dtype, replace(config, residual_dropout=0.3))


def test_every_mesh_drops_the_same_elements():
    config = replace(DROPPING, attention_dropout=0.2)
    data = block_data(config, np.float32)

    def gathered(mesh, parallel):
        def run():
            return fuser.tree_map(lambda a: a.gather(), run_block(mesh, parallel, config, *data))

        return run_ranks(mesh.size, run)[0]

    wanted = gathered(mesh_of(1), "tp")
    for mesh, parallel in [(mesh_of(4), "tp"), (mesh_of(3), "sp"), (mesh_of(2, 2), "sp")]:
        fuser.tree_map(assert_close, gathered(mesh, parallel), wanted)


def gpt3_plans(ranks, parallel, overlap=True):
    config = SIZES["gpt3"]
    inputs = abstract_inputs(config, mesh_of(ranks), parallel, 1, BF16)
    serial = fuser.jit(block, static_argnames="config", overlap=overlap)
    return fuser.vjp_plans(serial, *inputs, 0, config, rank=0, backend="cuda")


@pytest.mark.parametrize("ranks", [2, 8])
def test_tensor_parallel_has_two_allreduces_each_way(ranks):
    for plan in gpt3_plans(ranks, "tp"):
        assert kinds(plan) == ["allreduce"] * 2


@pytest.mark.parametrize("ranks", [2, 8])
def test_sequence_parallel_gathers_and_scatters_twice_each_way(ranks):
    forward, backward = gpt3_plans(ranks, "sp")
    assert kinds(forward) == ["allgather", "reduce_scatter"] * 2
    assert [k for k in kinds(backward) if k != "allreduce"] == ["allgather", "reduce_scatter"] * 2
    summed = sum(c.nbytes for c in backward.collectives if c.kind == "allreduce")
    assert summed == 6 * 12288 * 4  # the six replicated parameters, in float32


def test_a_whole_step_needs_little_beyond_its_results():
    config = SIZES["gpt3"]

    def step(x, parameters, cotangent):
        y, pullback = fuser.vjp(lambda *given: block(*given, 0, config), x, parameters)
        return y, pullback(cotangent)

    x, parameters = abstract_inputs(config, mesh_of(8), "tp", 1, BF16)
    plan = fuser.jit(step, overlap=False).plan(x, parameters, x, rank=0, backend="cuda")
    assert plan.memory.arena_bytes < 1.5 * 2048 * 12288 * 2


@both_ways
def test_bias_dropout_residual_and_norm_are_one_kernel(parallel):
    forward, _ = gpt3_plans(8, parallel, overlap=False)
    generated = [k for k in forward.kernels if k.scheduler == "normalization"]
    assert len(generated) == 2
    assert {"randombits", "add", "rsqrt"} <= {node.op.name for node in generated[1].nodes}
