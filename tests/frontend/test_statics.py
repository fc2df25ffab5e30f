"""A plan is never reused for a static value, or an object's state, that it was not made for."""

import gc
import weakref
from collections import UserDict, deque
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from tests.support import mesh_of

ONES = np.ones(2, np.int32)


@dataclass(frozen=True)
class Frozen:
    value: object
    unseen: object = field(default=None, compare=False)


class Equal:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return hash(self.value)


class Tagged(tuple):
    @classmethod
    def of(cls, tag):
        own = cls(())
        own.tag = tag
        return own


PAIRS = [(1.0, 1), (1, True), (0.0, -0.0), (np.float32(0), np.float32(-0.0)), (0j, -0j)]
PAIRS += [(np.float32(1), np.float64(1)), (Decimal("1.0"), Decimal("1.00"))]
HOLDERS = {
    "bare": (lambda x: x, lambda x: x),
    "dataclass": (lambda x: Frozen((Frozen(x),)), lambda x: x.value[0].value),
    "field that is not compared": (lambda x: Frozen(0, x), lambda x: x.unseen),
    "class with __eq__": (Equal, lambda x: x.value),
    "attribute of a tuple": (Tagged.of, lambda x: x.tag),
    "frozenset": (lambda x: frozenset([x]), lambda x: next(iter(x))),
    "key": (lambda x: {x: 0}, lambda x: next(iter(x))),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_equal_values_that_behave_differently(holder):
    put, take = HOLDERS[holder]
    f = fuser.jit(lambda held: repr(take(held)), "held")
    for pair in PAIRS:
        for value in pair * 2:
            assert f(put(value)) == repr(value)


def test_the_keys_of_a_traced_dict():
    f = fuser.jit(lambda tree: repr(list(tree)))
    assert [f({key: ONES}) for key in (1, 1.0, True)] == ["[1]", "[1.0]", "[True]"]


class Layer:
    def __init__(self):
        self.weight, self.table = fuser.shard(ONES, mesh_of(1)), ONES.copy()
        self.inner, self.steps, self.traces = Equal([{"scale": 1}]), 0, 0
        self.inner.parent = self

    def forward(self, x):
        self.traces += 1
        return self.scaled(x * self.weight * self.table)

    def scaled(self, x):
        return x * self.inner.value[0]["scale"]

    jitted = fuser.jit(forward)
    __call__ = forward


@pytest.mark.parametrize(
    "bind",
    [
        lambda layer: layer.jitted,
        lambda layer: fuser.jit(layer.forward),
        fuser.jit,
    ],
)
def test_a_method_sees_its_objects_new_state(bind):
    layer = Layer()
    f = bind(layer)

    def results():
        layer.steps += 1  # which it does not read
        return {f(ONES).gather()[0].item() for _ in range(2)}

    assert results() == results() == {1} and layer.traces == 1
    layer.weight = fuser.shard(2 * ONES, mesh_of(1))
    assert results() == {2}
    layer.inner.value[0]["scale"] = 3
    assert results() == {6}
    layer.table *= 5
    assert results() == {30} and layer.traces == 4


def test_state_in_a_class_or_in_any_container():
    class Base:
        by = 1

        @classmethod
        def of_class(cls, x):
            return x * cls.by

    class Settings(dict):
        pass

    class Own(Base):
        def __init__(self):
            self.recent, self.table, self.settings = deque([1]), UserDict(by=1), Settings()
            self.settings.by = 1

        def forward(self, x):
            return x * self.by * self.recent[-1] * self.table["by"] * self.settings.by

    own = Own()
    fs = fuser.jit(own.forward), fuser.jit(Own.of_class)

    def results():
        return [f(ONES).gather()[0] for f in fs]

    assert results() == [1, 1]
    Base.by = 2
    assert results() == [2, 2]
    own.recent.append(3)
    assert results() == [6, 2]
    own.table["by"] = 5
    assert results() == [30, 2]
    own.settings.by = 7
    assert results() == [210, 2]


def test_a_large_array_that_is_updated_in_place():
    f, own = fuser.jit(lambda own: fuser.ops.sum(own.value), "own"), Layer()
    own.value = np.ones((300, 300)).T
    assert f(own).item() == 90000
    own.value -= 0.5
    assert f(own).item() == 45000


def test_an_attribute_that_is_read_without_being_named():
    f, holder = fuser.jit(lambda x, own, name: x * getattr(own, name), "own"), Layer()
    for holder.steps in (2, 3):
        assert f(ONES, holder, "steps").gather()[0] == holder.steps


@dataclass(frozen=True)
class Scale:
    by: int

    @fuser.jit
    def jitted(self, x):
        return x * self.by


def test_plans_keep_no_instance_alive():
    owners = [own for i in range(10) for own in (Layer(), Scale(i))]
    references = [weakref.ref(own) for own in (*owners, owners[0].weight)]
    assert len([own.jitted(ONES) for own in owners]) == 20
    del owners
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_torch_size_is_a_shape():
    size = pytest.importorskip("torch").Size
    for f in (fuser.jit(ops.reshape), fuser.jit(ops.reshape, "shape")):
        for shape in ((2, 1), (1, 2)):
            assert f(ONES, size(shape)).shape == shape
