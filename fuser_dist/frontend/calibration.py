"""Measures the rates of the machine that the job runs on."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import RankError
from fuser_dist.frontend.jit import jit
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.timing import benchmark
from fuser_dist.ir.dtypes import BFLOAT16, FLOAT32, DType
from fuser_dist.ir.target import Rates, changed_rates
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import SpecLike
from fuser_dist.plan.cost import LIBRARY_START, bus_share

_RUNS = 10
_CHAIN = 17  # steps in a row, to tell the time of one from that of the call


@changed_rates(peer=False)
def calibrate() -> Rates:
    """Every rank calls it and gets the same rates. Links that the job lacks keep their defaults."""
    session = current_session()
    side = 4096 if session.backend.target.backend == "cuda" else 256
    mesh = nodes()

    def products(x: Any, count: int) -> Any:
        for _ in range(count):
            x = x @ x.T
        return x

    def flops(dtype: DType) -> float:
        return 2 * side**3 / _each(products, _noise((side, side), dtype, mesh), 3)

    def attentions(x: Any, count: int) -> Any:
        for _ in range(count):
            x = ops.attention(x, x, x, causal=True)
        return x

    def sums(x: Any, count: int) -> Any:
        return x + 1

    heads = (1, 16, side // 2, 128)
    large = _noise((4 * side, side), FLOAT32, mesh)
    rates = Rates(
        half_flops=flops(BFLOAT16),
        float_flops=flops(FLOAT32),
        attention_flops=2
        * math.prod(heads)
        * heads[2]
        / _each(attentions, _noise(heads, BFLOAT16, mesh), 3),
        memory_bytes=2 * 4 * math.prod(large.shape) / _seconds(sums, large, 1),
        kernel_seconds=_each(products, _noise((16, 16), BFLOAT16, mesh), _CHAIN) / LIBRARY_START,
    )
    if mesh.size > 1:
        rates = replace(rates, node_ranks=mesh.extent("x"))
    if mesh.extent("x") > 1:
        seconds, rate = _link(mesh, "x", side, rates)
        rates = replace(rates, link_seconds=seconds, link_bytes=rate)
    if mesh.extent("y") > 1:
        seconds, rate = _link(mesh, "y", side, rates)
        seconds /= math.log2(mesh.extent("y"))
        rates = replace(rates, network_seconds=seconds, network_bytes=rate)
    return rates


def nodes() -> DeviceMesh:
    """A row for each node."""
    world = current_session().world
    places = world.allgather((world.local_rank, world.local_size))
    width = places[0][1]
    if places != [(rank % width, width) for rank in range(world.size)]:
        raise RankError("measuring links needs the same number of consecutive ranks on each node")
    return DeviceMesh(np.arange(world.size).reshape(-1, width))


def _noise(shape: tuple[int, ...], dtype: DType, mesh: DeviceMesh, spec: SpecLike = None) -> Any:
    """Random data, since a GPU multiplies zeros faster. Its products with itself stay finite."""

    def draw(seed: Any) -> Any:
        values = ops.normal(shape, seed) * (0.5 / math.sqrt(shape[-1]))
        return ops.reshard(ops.astype(values, dtype), spec, mesh)

    return jit(draw)(0)


def _seconds(function: Callable[[Any, int], Any], x: Any, count: int) -> float:
    compiled = jit(function, static_argnames="count", overlap=False)
    return benchmark(lambda: compiled(x, count), _RUNS, 2).max_of_min_ms / 1e3


def _each(function: Callable[[Any, int], Any], x: Any, count: int) -> float:
    """The seconds of one of the function's `count` steps."""
    one, many = _seconds(function, x, 1), _seconds(function, x, count)
    return max((many - one) / (count - 1), many / count / 10)


def _link(mesh: DeviceMesh, axis: str, side: int, rates: Rates) -> tuple[float, float]:
    """The latency and the bus bandwidth along a mesh axis."""
    ranks = mesh.extent(axis)

    def allreduces(x: Any, count: int) -> Any:
        for _ in range(count):
            x = x - ops.mean(x, axis=0)
        return x

    def allgather(x: Any, count: int) -> Any:
        return ops.reshard(x, None)

    step = _each(allreduces, _noise((ranks, 16), FLOAT32, mesh, (axis, None)), _CHAIN)
    latency = max(step - rates.kernel_seconds, step / 2)
    shape = (ranks * -(-side // ranks), side)
    seconds = _seconds(allgather, _noise(shape, FLOAT32, mesh, (axis, None)), 1)
    sent = 4 * math.prod(shape) * bus_share("allgather", ranks)
    return latency, sent / max(seconds - latency, seconds / 2)
