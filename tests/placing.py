"""Random meshes, specs and strides, and arrays that lie that way."""

import math

import numpy as np

import fuser_dist as fuser
from fuser_dist import DeviceMesh, Stored, Strided

MESH_SHAPES = [
    (2,),
    (3,),
    (2, 2),
    (4,),
    (1,),
    (5,),
    (2, 3),
    (3, 2),
    (1, 2),
    (4, 2),
    (2, 2, 2),
    (8,),
]
STRIDES = ["dense", "dense", "dense", "transposed", "step", "offset", "reversed"]


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0] or [1]


def random_mesh(rng, shape, world):
    """Any of the job's ranks, in any order."""
    ranks = rng.sample(range(world), math.prod(shape))
    return DeviceMesh(np.reshape(ranks if rng.random() < 0.5 else sorted(ranks), shape))


def random_cut(rng, axis, extent, strided=0.3):
    if extent < 2 or rng.random() < 1 - strided:
        return axis
    if rng.random() < 0.6:
        groups = rng.choice(divisors(extent))
        return Strided(axis, groups, rng.choice(divisors(extent // groups)))
    edges = [0, *sorted(rng.sample(range(1, extent), min(extent - 1, rng.randint(1, 2)))), extent]
    runs = np.diff(edges).tolist()
    return Strided(axis, runs, [rng.choice([1, *divisors(run)]) for run in runs])


def random_spec(rng, mesh, shape, stored=0.1):
    cuts = [[] for _ in shape]
    for name in rng.sample(mesh.axes, len(mesh.axes)):
        if shape and rng.random() < 0.8:
            axis = rng.randrange(len(shape))
            cut = Stored(name) if rng.random() < stored else random_cut(rng, name, shape[axis])
            cuts[axis].append(cut)
    cuts = [sorted(own, key=lambda cut: isinstance(cut, Stored)) for own in cuts]
    return tuple(None if not own else own[0] if len(own) == 1 else tuple(own) for own in cuts)


def on_device(array):
    """A dense copy in the backend's memory."""
    return fuser.shard(array, DeviceMesh([fuser.world().rank])).local


def with_strides(array, strides):
    """The same values in the backend's memory, as one of `STRIDES`. Gaps hold NaN."""
    if strides == "dense" or not array.ndim or not array.size:
        return on_device(array)
    if strides == "transposed":
        return on_device(array.T).T
    view = {"step": slice(0, None, 2), "offset": slice(1, None), "reversed": slice(None, None, -1)}
    length = array.shape[-1]
    padded = {"step": 2 * length, "offset": length + 1, "reversed": length}[strides]
    buffer = np.full((*array.shape[:-1], padded), np.nan if array.dtype.kind in "fV" else 1)
    buffer = buffer.astype(array.dtype)
    buffer[..., view[strides]] = array
    return on_device(buffer)[..., view[strides]]


def place(array, mesh, spec=None, strides="dense"):
    """`shard`, with this rank's part lying in memory as `strides` says."""
    sharded = fuser.shard(array, mesh, spec)
    if strides == "dense" or sharded.local is None or not sharded.local.size:
        return sharded
    owned = np.zeros(array.shape, bool)
    for slices in sharded.local_slices:
        owned[slices] = True
    local = with_strides(array[owned].reshape(sharded.local.shape), strides)
    return fuser.from_local(local, mesh, spec, array.shape)
