"""No pass changes a node or a tensor. This also covers code in which mypy sees only `Any`."""

import ml_dtypes

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.models.block import SIZES, abstract_inputs, block


def test_planning_sets_each_attribute_once(monkeypatch):
    changed = []

    def record(self, name, value):
        if hasattr(self, name):
            changed.append(f"{type(self).__name__}.{name}")
        object.__setattr__(self, name, value)

    for kind in Node, Tensor:
        monkeypatch.setattr(kind, "__setattr__", record)
    config, mesh = SIZES["gpt3"], fuser.DeviceMesh([[0, 1], [2, 3]])
    x, parameters = abstract_inputs(config, mesh, "sp", 2, ml_dtypes.bfloat16)
    step = fuser.jit(fuser.grad(lambda p, x: ops.mean(block(x, p, 0, config))), overlap=2)
    assert step.plan(parameters, x, rank=0, backend="cuda").collectives
    assert not changed
