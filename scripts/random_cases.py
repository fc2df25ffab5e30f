"""Programs drawn from a seed, and a few fixed ones, each written for fuser_dist and for PyTorch."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import fuser_dist as fuser
from fuser_dist import ops

Shape = tuple[int, ...]
LEAST_BYTES, MOST_BYTES = 2**20, 2**30  # of a program's first argument


class Input(NamedTuple):
    """Normal values, or with `below` integers from 0 up to it. `skewed` ones follow Zipf's law."""

    shape: Shape
    below: int = 0
    skewed: bool = False

    def make(self, dtype: torch.dtype, device: str) -> torch.Tensor:
        if not self.below:
            return torch.randn(self.shape, dtype=dtype, device=device)
        if self.skewed:
            return (self.below ** torch.rand(self.shape, device=device)).long() - 1
        return torch.randint(self.below, self.shape, device=device)


class Step(NamedTuple):
    """Takes the result of the step before and its own `inputs`, and gives a result of `shape`."""

    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    shape: Shape
    inputs: Sequence[Input] = ()
    scatters: bool = False  # PyTorch must then run in its deterministic mode


class Program(NamedTuple):
    dtype: str
    first: Input
    steps: Sequence[Step]

    def inputs(self, device: str = "cuda") -> list[torch.Tensor]:
        torch.manual_seed(0)
        wanted = [self.first, *(own for step in self.steps for own in step.inputs)]
        return [own.make(getattr(torch, self.dtype), device) for own in wanted]

    def function(self, side: str) -> Callable[..., Any]:
        """`side` is "ours" or "theirs"."""
        calls = [(getattr(step, side), len(step.inputs)) for step in self.steps]

        def run(x: Any, *rest: Any) -> Any:
            for call, count in calls:
                x, rest = call(x, *rest[:count]), rest[count:]
            return x.contiguous() if side == "theirs" else x

        return run

    def __str__(self) -> str:
        shape = "x".join(map(str, self.first.shape))
        return f"{self.dtype} {shape} {' '.join(step.name for step in self.steps)}"


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def _same(name: str, f: Callable[..., Any], shape: Shape, *inputs: Input) -> Step:
    """A step that both sides spell alike. `f` takes the namespace first."""
    return Step(name, lambda *x: f(ops, *x), lambda *x: f(torch, *x), shape, inputs)


def pointwise(rng: random.Random, shape: Shape, axis: int) -> Step:
    return rng.choice(
        [
            Step("gelu", ops.gelu, F.gelu, shape),
            _same("softcap", lambda xp, x: 30 * xp.tanh(x / 30), shape),
            _same("gate", lambda xp, x, y: x * xp.sigmoid(y), shape, Input(shape)),
            _same(f"bias{axis}", lambda xp, x, y: x + y, shape, Input(_with(shape, axis, 1))),
        ]
    )


def reduction(rng: random.Random, shape: Shape, axis: int) -> Step:
    ours, theirs = rng.choice([(ops.sum, torch.sum), (ops.max, torch.amax), (ops.var, torch.var)])
    options = {"correction": 0} if ours is ops.var else {}
    return Step(
        f"{ours.__name__}{axis}",
        lambda x: ours(x, axis, keepdims=True),
        lambda x: theirs(x, axis, keepdim=True, **options),
        _with(shape, axis, 1),
    )


def normalization(rng: random.Random, shape: Shape, axis: int) -> Step:
    def standardized(x: Any) -> Any:
        centred = x - ops.mean(x, axis, keepdims=True)
        return centred * ops.rsqrt(ops.var(x, axis, keepdims=True) + 1e-5)

    def torch_standardized(x: torch.Tensor) -> torch.Tensor:
        variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
        return (x - mean) * torch.rsqrt(variance + 1e-5)

    return rng.choice(
        [
            _same(f"softmax{axis}", lambda xp, x: xp.softmax(x, axis), shape),
            _same(f"log_softmax{axis}", lambda xp, x: xp.log_softmax(x, axis), shape),
            Step(f"standardize{axis}", standardized, torch_standardized, shape),
        ]
    )


def movement(rng: random.Random, shape: Shape, axis: int) -> Step:
    def part(x: Any, start: int | None, stop: int | None) -> Any:
        return x[:, start:stop] if axis else x[start:stop]

    def rolled(xp: Any, x: Any) -> Any:
        return xp.concat([part(x, 1, None), part(x, None, 1)], axis)

    def differences(xp: Any, x: Any) -> Any:
        return part(x, 1, None) - part(x, None, -1)

    return rng.choice(
        [
            _same("transpose", lambda xp, x: x.T, shape[::-1]),
            _same(f"roll{axis}", rolled, shape),
            _same(f"diff{axis}", differences, _with(shape, axis, shape[axis] - 1)),
        ]
    )


def sorting(rng: random.Random, shape: Shape, axis: int) -> Step:
    k = _log_uniform(rng, 1, min(shape[axis] // 2, 1024))
    return rng.choice([_sort(shape, axis), _top(shape, axis, k)])


def _sort(shape: Shape, axis: int) -> Step:
    def theirs(x: torch.Tensor) -> torch.Tensor:
        return torch.sort(x, dim=axis, stable=True)[0]

    return Step(f"sort{axis}", lambda x: ops.sort(x, axis), theirs, shape)


def _top(shape: Shape, axis: int, k: int) -> Step:
    return _same(f"top{k}_{axis}", lambda xp, x: xp.topk(x, k, axis)[0], _with(shape, axis, k))


def scan(rng: random.Random | None, shape: Shape, axis: int) -> Step:
    return Step(
        f"cumsum{axis}", lambda x: ops.cumulative_sum(x, axis), lambda x: x.cumsum(axis), shape
    )


def lookup(rng: random.Random, shape: Shape, axis: int) -> Step:
    return Step(
        f"take{axis}",
        lambda x, ids: ops.take(x, ids, axis),
        lambda x, ids: x.index_select(axis, ids),
        shape,
        [Input((shape[axis],), shape[axis], rng.random() < 0.5)],
    )


def scatter(rng: random.Random, shape: Shape, axis: int) -> Step:
    """Adds whole rows or columns into fewer, as an embedding's gradient does."""
    result = _with(shape, axis, _log_uniform(rng, 2, shape[axis]))

    def ours(x: Any, ids: Any) -> Any:
        index = ops.broadcast_to(ops.expand_dims(ids, 1 - axis), shape)
        return ops.scatter_add(ops.zeros(result, x.dtype), index, x, axis)

    def theirs(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(result).index_add(axis, ids, x)

    ids = Input((shape[axis],), result[axis], rng.random() < 0.5)
    return Step(f"scatter{axis}_{result[axis]}", ours, theirs, result, [ids], scatters=True)


def product(rng: random.Random, shape: Shape, axis: int) -> Step:
    extent = _log_uniform(rng, 1, min(*shape, 256))
    weights, scale = Input((extent, shape[axis])), shape[axis] ** -0.5

    def multiplied(xp: Any, x: Any, w: Any) -> Any:
        return (x @ w.T if axis else w @ x) * scale

    return _same(f"matmul{axis}_{extent}", multiplied, _with(shape, axis, extent), weights)


FAMILIES = [pointwise, reduction, normalization, movement, sorting, scan, lookup, scatter, product]


def draw(seed: int, number: int, most_bytes: int = MOST_BYTES) -> Program:
    """One to three steps on a matrix, from long and thin to square. A third of its extents are
    any number, and the others multiples of 8."""
    rng = random.Random(f"{seed} {number}")
    dtype = rng.choice(["float32", "bfloat16"])
    size = _log_uniform(rng, min(LEAST_BYTES, most_bytes), most_bytes)
    size //= getattr(torch, dtype).itemsize
    short = _log_uniform(rng, 4, math.sqrt(size))
    extents = [n if rng.random() < 1 / 3 else max(8, n // 8 * 8) for n in (short, size // short)]
    rng.shuffle(extents)
    first = shape = tuple(extents)
    steps: list[Step] = []
    for _ in range(rng.randint(1, 3)):
        axis = rng.randrange(2)
        if shape[axis] > 2:
            steps.append(rng.choice(FAMILIES)(rng, shape, axis))
            shape = steps[-1].shape
    return Program(dtype, Input(first), steps)


def _embedding(table: Any, ids: Any, cotangent: Any) -> Any:
    rows, pullback = fuser.vjp(lambda table: ops.embedding(ids, table), table)
    return pullback(rows * cotangent)[0]


def _torch_embedding(table: torch.Tensor, ids: torch.Tensor, cotangent: torch.Tensor) -> Any:
    rows, pullback = torch.func.vjp(lambda table: F.embedding(ids, table), table)
    return pullback(rows * cotangent)[0]


def _stencil(xp: Any, x: Any) -> Any:
    return x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]


def _fixed() -> list[Program]:
    half, single, logits, square = "bfloat16", "float32", (8, 128256), (8192, 8192)
    table, line = (128256, 4096), (2**20,)

    def embedding(name: str, skewed: bool) -> Program:
        inputs = Input((16384,), table[0], skewed), Input((16384, table[1]))
        return Program(
            half, Input(table), [Step(name, _embedding, _torch_embedding, table, inputs)]
        )

    def argsort(length: int) -> Program:
        step = Step("argsort", ops.argsort, lambda x: x.argsort(stable=True), (length,))
        return Program("int64", Input((length,), 128), [step])

    scattered = Step(
        "scatter_add",
        lambda x, index, values: ops.scatter_add(x, index, values, 0),
        lambda x, index, values: x.scatter_add(0, index, values),
        line,
        [Input(line, line[0]), Input(line)],
        scatters=True,
    )
    capped = _same(
        "softcap log_softmax1", lambda xp, x: xp.log_softmax(30 * xp.tanh(x / 30), 1), ()
    )
    return [
        embedding("embedding", False),
        embedding("embedding, Zipf ids", True),
        Program(single, Input(logits), [_sort(logits, 1)]),
        Program(single, Input(logits), [_top(logits, 1, 50)]),
        argsort(2**17),
        argsort(2**20),
        Program(single, Input((2**24,)), [scan(None, (2**24,), 0)]),
        Program(single, Input(line), [scattered]),
        Program(half, Input((700, 152064)), [capped]),
        Program(half, Input(square), [_same("softmax0", lambda xp, x: xp.softmax(x, 0), square)]),
        Program(single, Input(square), [_same("stencil", _stencil, (8190, 8190))]),
    ]


FIXED = _fixed()
