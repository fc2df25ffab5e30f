"""Sets `choose_specs` beside hand-written layouts, by the cost model. It needs no GPU."""

import argparse
import pprint
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import fuser_dist as fuser
from fuser_dist import ArraySpec, DeviceMesh, Stored, ops
from fuser_dist.models.block import SIZES, block, parameter_table
from fuser_dist.models.llama import Llama
from fuser_dist.models.training import State, train_step

BF16 = ml_dtypes.bfloat16


def llama(width, inner, layers, heads, key_heads=8, vocabulary=128256):
    return Llama(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
    )


def with_specs(arrays, specs):
    return fuser.tree_map(lambda x, spec: ArraySpec(x.shape, x.dtype, x.mesh, spec), arrays, specs)


@dataclass
class Case:
    """`layouts` has, for each name, the specs of the arguments at `argnums`."""

    f: Callable[..., Any]
    args: tuple[Any, ...]
    argnums: tuple[int, ...]
    layouts: dict[str, tuple[Any, ...]]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def choose(self, memory_bytes):
        options = {"argnums": self.argnums, "memory_bytes": memory_bytes, "backend": "cuda"}
        return fuser.choose_specs(self.f, *self.args, **options, **self.kwargs)

    def plan(self, specs):
        args = list(self.args)
        for i, own in zip(self.argnums, specs, strict=True):
            args[i] = with_specs(args[i], own)
        return self.f.plan(*args, rank=0, backend="cuda", **self.kwargs)


def block_case(config, mesh, batch):
    """Forward and backward of one block."""

    def loss(p, x, seed):
        return ops.mean(ops.square(block(x, p, seed, config)))

    table = parameter_table(config)
    weights = {name: ArraySpec(shape, BF16, mesh) for name, (shape, _) in table.items()}
    x = ArraySpec((batch, config.tokens, config.hidden), BF16, mesh)
    megatron = {name: spec for name, (_, spec) in table.items()}
    stored = {
        name: (Stored("x"), None) if len(w.shape) == 2 else None for name, w in weights.items()
    }
    layouts = {
        "tensor": (megatron, None),
        "tensor and sequence": (megatron, (None, "x", None)),
        "data": (dict.fromkeys(table), ("x", None, None)),
        "data, stored": (stored, ("x", None, None)),
    }
    return Case(fuser.jit(fuser.value_and_grad(loss, (0, 1))), (weights, x, 0), (0, 1), layouts)


def training_case(model, mesh, batch, length):
    """AdamW on float32 weights, with forward and backward in bfloat16."""
    table, outer = model.table(), "y" if len(mesh.shape) > 1 else None
    weights = {name: ArraySpec(own.shape, np.float32, mesh) for name, own in table.items()}
    state = State(weights, weights, weights, ArraySpec((), np.int64, mesh))
    tokens = ArraySpec((batch, length), np.int64, mesh)

    def layout(specs, spec_of_tokens):
        return State(specs, specs, specs, ()), spec_of_tokens, spec_of_tokens

    def stored(*axes):
        cuts = tuple(map(Stored, axes))
        return {name: (cuts, None) if len(w.shape) == 2 else None for name, w in weights.items()}

    megatron = {name: w.spec for name, w in model.abstract_weights(mesh, BF16, outer).items()}
    layouts = {
        "tensor": layout(megatron, (outer, None)),
        "tensor and sequence": layout(megatron, (outer, "x")),
        "data, stored": layout(stored(*mesh.axes), (mesh.axes, None)),
    }
    if outer:
        layouts["data and sequence, stored"] = layout(stored(*mesh.axes), (outer, "x"))
    args = (model, state, tokens, tokens, 1e-4)
    return Case(train_step, args, (1, 2, 3), layouts, {"dtype": BF16, "recompute": True})


NODE, NODES = DeviceMesh(range(8)), DeviceMesh(np.arange(128).reshape(16, 8))
CASES = {
    "gpt3-block": partial(block_case, SIZES["gpt3"], NODE, 1),
    "gpt3-block-8": partial(block_case, SIZES["gpt3"], NODE, 8),
    "llama-8b": partial(training_case, llama(4096, 14336, 32, 32), NODE, 8, 8192),
    "llama-70b": partial(training_case, llama(8192, 28672, 80, 64), NODES, 32, 8192),
}


def one_layer(specs):
    """For printing: the first of the weights whose names differ only in a number."""
    if isinstance(specs, State):
        return {name: s for name, s in specs.weights.items() if not re.search("[1-9]", name)}
    return specs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--memory", type=float, default=80e9, help="bytes on each rank")
    options = parser.parse_args()
    for name in options.cases or CASES:
        case, start = CASES[name](), time.process_time()
        chosen = case.choose(options.memory)
        print(f"{name}: the search took {time.process_time() - start:.0f} s of CPU time")
        pprint.pp([one_layer(specs) for specs in chosen], width=100)
        for label, specs in ({"chosen": chosen} | case.layouts).items():
            plan = case.plan(specs)
            seconds, peak = plan.estimated_seconds, plan.peak_bytes
            print(f"  {label:26} {seconds * 1e3:10.2f} ms {peak / 1e9:8.1f} GB", flush=True)


if __name__ == "__main__":
    main()
