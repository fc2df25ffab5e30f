"""Runs the block, and compares it with PyTorch in float64."""

import numpy as np
import torch
import torch.nn.functional as F

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.models.block import BlockConfig, activation_spec, block, parameter_table
from tests.support import assert_matches

PLAIN = BlockConfig(64, 4, 24, 0.0, 0.0)
SEED = 7
step = fuser.jit(block, static_argnames="config")


def block_data(config, dtype, batch=2):
    rng = np.random.default_rng(0)
    x, cotangent = rng.normal(size=(2, batch, config.tokens, config.hidden)).astype(dtype)
    parameters = {
        name: (rng.normal(size=shape) * (shape[1] ** -0.5 if shape[1:] else 0.5)).astype(dtype)
        for name, (shape, _) in parameter_table(config).items()
    }
    return x, parameters, cotangent


def residual_masks(shape, config):
    """The factors of both residual dropouts, which have the streams 1 and 2 after attention's."""

    @fuser.jit
    def draw(seed):
        return [ops.dropout(ops.ones(shape), config.residual_dropout, seed) for _ in range(3)][1:]

    return [mask.gather() for mask in draw(SEED)]


def torch_block(x, parameters, cotangent, config, masks):
    def tracked(array):
        return torch.tensor(array.astype(np.float64), requires_grad=True)

    x, p = tracked(x), {name: tracked(array) for name, array in parameters.items()}
    first, second = (torch.tensor(mask, dtype=torch.float64) for mask in masks)

    def layer(y, name):
        if name.startswith("ln"):
            return F.layer_norm(y, y.shape[-1:], p[name + "_w"], p[name + "_b"])
        return F.linear(y, p[name + "_w"], p[name + "_b"])

    qkv = layer(layer(x, "ln1"), "qkv").unflatten(-1, (3, config.heads, -1))
    heads = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
    y = x + first * layer(heads.transpose(1, 2).flatten(2), "out")
    y = y + second * layer(F.gelu(layer(layer(y, "ln2"), "up"), approximate="tanh"), "down")
    y.backward(torch.tensor(cotangent.astype(np.float64)))
    return y.detach().numpy(), x.grad.numpy(), {name: t.grad.numpy() for name, t in p.items()}


def run_block(mesh, parallel, config, x, parameters, cotangent):
    spec, table = activation_spec(mesh, parallel), parameter_table(config)
    shards = {name: fuser.shard(array, mesh, table[name][1]) for name, array in parameters.items()}
    y, pullback = fuser.vjp(step, fuser.shard(x, mesh, spec), shards, SEED, config)
    dx, grads, *_ = pullback(fuser.shard(cotangent, mesh, spec))
    assert y.spec == dx.spec == spec
    assert all(grads[name].spec == shards[name].spec for name in shards)
    return y, dx, grads


def check_block(mesh, parallel, dtype, config=PLAIN):
    data = block_data(config, dtype)
    wanted = torch_block(*data, config, residual_masks(data[0].shape, config))
    fuser.tree_map(assert_matches, run_block(mesh, parallel, config, *data), wanted)
