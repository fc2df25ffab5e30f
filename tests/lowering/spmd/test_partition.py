"""What `checkpoint` and `Stored` save, and that deep programs plan."""

import sys

import fuser_dist as fuser
from fuser_dist import Stored, ops
from fuser_dist.models.block import BlockConfig, abstract_inputs, block
from tests.support import BF16, mesh_of


def peak_of_eight_blocks(config, x, parameters, wrap=lambda f: f):
    def loss(layers, x):
        for own in layers:
            x = wrap(block)(x, own, 0, config)
        return ops.mean(ops.square(x))

    return fuser.grad(loss).plan([parameters] * 8, x, rank=0, backend="cpu").peak_bytes


def test_checkpoint_halves_the_peak_where_activations_dominate():
    config = BlockConfig(256, 8, 2048)
    inputs = abstract_inputs(config, mesh_of(2), "tp", 8, BF16)
    saving = peak_of_eight_blocks(config, *inputs, fuser.checkpoint)
    assert saving <= peak_of_eight_blocks(config, *inputs) / 2


def test_stored_over_eight_ranks_halves_the_peak_where_weights_dominate():
    config, mesh = BlockConfig(4096, 32, 16), mesh_of(8, 1)
    x, whole = abstract_inputs(config, mesh, "tp", 8, BF16)
    stored = {
        name: fuser.ArraySpec(p.shape, BF16, mesh, (Stored("y"), None)[: len(p.shape)])
        for name, p in whole.items()
    }
    peak = peak_of_eight_blocks(config, x, stored)
    assert peak <= peak_of_eight_blocks(config, x, whole) / 2
    # A rank's shares of all weights and gradients come to two blocks; the rest is in passing use.
    one_block = 12 * config.hidden**2 * BF16.itemsize
    assert peak <= 4 * one_block


def test_depth_meets_no_recursion_limit():
    def loss(x):
        x = x @ x
        for _ in range(sys.getrecursionlimit() + 100):
            x = ops.sin(x)
        return ops.sum(x @ x)

    x = fuser.ArraySpec((8, 8), BF16, mesh_of(2), ("x", None))
    assert fuser.grad(loss).plan(x, backend="cpu").outputs[0].spec == x.spec


def test_backward_does_not_remake_the_residual_stream_of_all_layers_at_once():
    """As under autocast, the terms are half as large as the stream, so they look cheap to save."""

    def layers(x, weights):
        for weight in weights:
            x = x + ops.linear(ops.rms_norm(x).astype(BF16), weight)
        return ops.rms_norm(x)

    def most_operands(depth):
        x = fuser.ArraySpec((512, 256), "float32", mesh_of(1))
        weights = [fuser.ArraySpec((256, 256), BF16, mesh_of(1))] * depth
        _, backward = fuser.vjp_plans(layers, x, weights, backend="cpu")
        return max(len(kernel.reads) + len(kernel.writes) for kernel in backward.kernels)

    assert most_operands(12) == most_operands(6)
