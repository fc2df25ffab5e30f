"""Random programs on random shardings, and their comparison with PyTorch in float64."""

import math
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

import fuser_dist as fuser
from fuser_dist.testing import run_ranks
from tests.ops.steps import FLOATS, STEPS, Unfit, name_of, require
from tests.placing import MESH_SHAPES, STRIDES, place, random_mesh, random_spec
from tests.support import TOLERANCE, assert_matches

EXTENTS = [0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 6, 7, 8, 8, 8, 9, 12, 13, 16, 16, 37, 64]
COMMON = ["reshard", "reshard", "reshape", "reshape", "arithmetic", "matmul", "linear", "sum"]
LARGEST_SIZE, LARGEST_VALUE = 6000, 300


@dataclass(eq=False)
class Value:
    data: torch.Tensor  # float64 for every floating dtype
    dtype: torch.dtype
    mesh: fuser.DeviceMesh
    exact: bool = True  # whether our value must equal the oracle's to the last bit
    spec: tuple | None = None  # of an input; None passes it as a plain array
    strides: str = "dense"

    shape = property(lambda self: tuple(self.data.shape))
    ndim = property(lambda self: self.data.ndim)
    size = property(lambda self: self.data.numel())
    array = property(lambda self: self.data.numpy().astype(name_of(self.dtype)))

    def placed(self):
        array = self.array
        return array if self.spec is None else place(array, self.mesh, self.spec, self.strides)

    def __str__(self):
        return f"{name_of(self.dtype)}{list(self.shape)} on {self.mesh}"


class Program:
    """`length` steps, drawn from `seed`. A shorter program is the start of a longer one."""

    def __init__(self, seed, length, mesh_shape, dtype, names=(*STEPS, *COMMON)):
        self.call = f"Program({seed}, {length}, {mesh_shape}, {dtype})"
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.world = min(math.prod(mesh_shape) + (self.rng.random() < 0.2), 8)
        others = [shape for shape in [*MESH_SHAPES, (1,)] if math.prod(shape) <= self.world]
        shapes = [mesh_shape, self.rng.choice(others), self.rng.choice(others)]
        self.meshes = [random_mesh(self.rng, shape, self.world) for shape in shapes]
        self.mesh, self.dtype = self.meshes[0], dtype
        self.form = self.rng.choice(["inside", "inside", "outside", "checkpoint", "donated"])
        self.overlap = self.rng.choice([True, True, False, 2, 3])
        self.inputs, self.values, self.steps, self.streams = [], [], [], 0
        self.widening = True
        for _ in range(length):
            name = self.rng.choice(names)
            if not any(self._try(name) for _ in range(30)):
                self._try("reshard")
        read = {operand for _, operands, *_ in self.steps for operand in operands}
        results = [result for *_, result in self.steps]
        self.outputs = [v for v in results if v not in read or self.rng.random() < 0.15]
        self.cotangents = []
        for output in self.outputs:
            self.mesh = output.mesh
            self.cotangents.append(self._fresh(self._numbers(output.shape, dtype), output.dtype))

    def extent(self):
        return self.rng.choice(EXTENTS)

    def shape(self, least, most):
        return tuple(self.extent() for _ in range(self.rng.randint(least, most)))

    def new_stream(self):
        self.streams += 1
        return self.streams - 1

    def cast(self, x, dtype):
        return x.to(torch.float64 if self.widening else dtype)

    def _numbers(self, shape, dtype):
        """Short fractions, which every dtype holds and among which ties are common."""
        require(math.prod(shape) <= LARGEST_SIZE)
        whole = torch.as_tensor(self.data.integers(-16, 17, shape))
        return whole / 8 if dtype in FLOATS else whole > 0 if dtype == torch.bool else whole

    def _fresh(self, data, dtype):
        data = data.to(torch.float64 if dtype in FLOATS else dtype)
        spec = None if self.rng.random() < 0.07 else random_spec(self.rng, self.mesh, data.shape)
        return Value(data, dtype, self.mesh, True, spec, self.rng.choice(STRIDES))

    def input(self, data, dtype):
        self.inputs.append(self._fresh(data, dtype))
        self.values.append(self.inputs[-1])
        return self.inputs[-1]

    def operand(self, shape, dtype):
        """A value of the program, or a new input."""
        alike = [v for v in self.values if (v.shape, v.dtype, v.mesh) == (shape, dtype, self.mesh)]
        if alike and self.rng.random() < 0.5:
            return self.rng.choice(alike)
        return self.input(self._numbers(shape, dtype), dtype)

    def indices(self, shape, extent, negative=False):
        require(math.prod(shape) <= LARGEST_SIZE)
        picks = torch.as_tensor(self.data.integers(-extent * negative, extent, shape))
        return self.input(picks, self.rng.choice([torch.int64, torch.int32]))

    def _first_operand(self):
        if self.values and self.rng.random() < 0.95:
            return self.values[-1] if self.rng.random() < 0.7 else self.rng.choice(self.values)
        self.mesh, shape = self.meshes[0], self.shape(self.rng.choice([0, 1, 2, 2]), 4)
        return self.input(self._numbers(shape, self.dtype), self.dtype)

    def _try(self, name):
        kind, before = STEPS[name], (len(self.inputs), len(self.values), self.streams)
        try:
            first = self._first_operand()
            self.mesh = first.mesh
            operands, ours, theirs = kind.draw(self, first)
            exact = all(operand.exact for operand in operands)
            require(exact or not kind.jumps)
            data = theirs(*(operand.data for operand in operands))
            require(data.numel() <= LARGEST_SIZE)
            self.widening = False
            dtype = theirs(*(operand.data.to(operand.dtype) for operand in operands)).dtype
            require(name_of(dtype) != "int16")
            if dtype in FLOATS:
                data = data.double()
                require((data.abs() <= LARGEST_VALUE).all())
                fits = (data.to(dtype) == data).all() and (data * 256 % 1 == 0).all()
                stays = kind.rounds == "never" or (kind.rounds == "rarely" and dtype.itemsize > 2)
                exact = bool(exact and fits and stays)
        except Unfit:
            del self.inputs[before[0] :], self.values[before[1] :]
            self.streams = before[2]
            return False
        finally:
            self.widening = True
        self.values.append(Value(data, dtype, self.mesh, exact))
        self.steps.append((name, operands, ours, theirs, self.values[-1]))
        return True

    def __call__(self, *arguments):
        known = dict(zip(self.inputs, arguments, strict=True))
        for _, operands, ours, _, result in self.steps:
            known[result] = ours(*(known[operand] for operand in operands))
        return [known[output] for output in self.outputs]

    def oracle(self, noise=0.0):
        """The outputs, then the gradients. `noise` stands for rounding after every step."""
        generator = torch.Generator().manual_seed(0)

        def rounded(x):
            return x * (1 + noise * torch.randn(x.shape, generator=generator, dtype=x.dtype))

        known = {v: v.data.clone().requires_grad_(v.dtype in FLOATS) for v in self.inputs}
        for _, operands, _, theirs, result in self.steps:
            uses = [known[operand].clone() for operand in operands]
            for use in uses:
                if use.requires_grad:
                    use.register_hook(lambda g: g if g is None else rounded(g))
            value = theirs(*uses).to(result.data.dtype)
            known[result] = value if result.exact else rounded(value)
        pairs = zip(self.outputs, self.cotangents, strict=True)
        loss = sum((known[v] * rounded(g.data)).sum() for v, g in pairs if known[v].requires_grad)
        if torch.is_tensor(loss):
            loss.backward()
        grads = [known[v].grad for v in self.varied]
        grads = [v.data * 0 if g is None else g for v, g in zip(self.varied, grads, strict=True)]
        return [x.detach().numpy() for x in [*(known[v] for v in self.outputs), *grads]]

    @property
    def varied(self):
        return [value for value in self.inputs if value.dtype in FLOATS]

    def run(self):
        """This rank's outputs, then its gradients."""

        jit = partial(fuser.jit, overlap=self.overlap)

        def both_ways(arguments, cotangents):
            f = fuser.checkpoint(self) if self.form == "checkpoint" else self
            outputs, pullback = fuser.vjp(jit(f), *arguments)
            return outputs + [g for g in pullback(cotangents) if g is not None]

        arguments = [value.placed() for value in self.inputs]
        cotangents = [value.placed() for value in self.cotangents]
        if self.form == "donated":
            return jit(both_ways, donate_argnames="arguments")(arguments, cotangents)
        results = (both_ways if self.form == "outside" else jit(both_ways))(arguments, cotangents)
        for value, argument in zip(self.inputs, arguments, strict=True):
            if value.spec is not None:
                assert_matches(argument, value.data.numpy(), 0)
        return results

    def check(self):
        """The error allowed is the coarsest dtype's, plus what rounding does to the oracle."""
        floats = [name_of(value.dtype) for value in self.values if value.dtype in FLOATS]
        tolerance = max((TOLERANCE[name] for name in floats), default=0)
        wanted, noisy = self.oracle(), self.oracle(tolerance / 4)

        def on_rank():
            values = self.outputs + self.varied
            for i, (got, value) in enumerate(zip(self.run(), values, strict=True)):
                assert got.dtype.name == name_of(value.dtype)
                if i >= len(self.outputs) and value.spec is not None:
                    assert (got.spec, got.mesh) == (value.spec, value.mesh)
                whole = got.gather()
                assert_matches(got, whole, 0)
                assert whole.shape == wanted[i].shape
                if i < len(self.outputs) and value.exact:
                    np.testing.assert_array_equal(whole.astype(wanted[i].dtype), wanted[i])
                    continue
                size = np.linalg.norm(wanted[i]) + math.sqrt(whole.size)
                allowed = tolerance * size + 4 * np.linalg.norm(noisy[i] - wanted[i])
                error = np.linalg.norm(whole.astype(np.float64) - wanted[i])
                assert error <= allowed, f"result {i} is off by {error:.3g} in {size:.3g}"

        try:
            run_ranks(self.world, on_rank)
        except Exception as error:
            error.add_note(str(self))
            raise

    def __str__(self):
        names = {value: f"v{i}" for i, value in enumerate(self.values)}
        lines = [f"{self.call} on {self.world} ranks, {self.form}, overlap={self.overlap}"]
        lines += [f"{names[v]}: {v}, {v.spec}, {v.strides}" for v in self.inputs]
        for name, operands, _, _, result in self.steps:
            lines.append(
                f"{names[result]}: {result} = {name}({', '.join(map(names.get, operands))})"
            )
        return "\n".join([*lines, f"return {', '.join(map(names.get, self.outputs))}"])
