"""Random attentions: lengths, masks, biases, options and shardings, with PyTorch in float64.

Each mask is written once, for `ops` and for `torch`. It gets the queries' positions `i`, the keys'
`j`, and `x`, which has the case's arrays.
"""

import math
import random

import numpy as np
import torch

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.lowering.spmd import shares, sharing_out
from fuser_dist.ops import attention_blocks
from fuser_dist.testing import run_ranks
from tests.placing import random_cut, random_mesh, random_spec
from tests.support import BF16, TOLERANCE, assert_close, assert_matches

LOWEST = float(np.finfo(np.float32).min)
MASKS = {
    "window": lambda xp, i, j, x: abs(i - j) < x["width"],
    "prefix": lambda xp, i, j, x: (j <= i) | (j < x["lengths"][:, None, None, None]),
    "padding": lambda xp, i, j, x: j < x["lengths"][:, None, None, None],
    "documents": lambda xp, i, j, x: x["rows"][:, None, :, None] == x["columns"][:, None, None, :],
    "strictly earlier": lambda xp, i, j, x: j < i,
    "blocks": lambda xp, i, j, x: (i // 3 + j // 5) % 2 == 0,
    "stored": lambda xp, i, j, x: x["keep"],
    "sliced": lambda xp, i, j, x: xp.tril(x["wider"], 2)[1:, 2:],
}
BIASES = {
    "alibi": lambda xp, i, j, x: x["slopes"][:, None, None] * -abs(i - j) / 8,
    "dense": lambda xp, i, j, x: x["dense"],
    "each key": lambda xp, i, j, x: x["each"][:, None, None, :],
    "table": lambda xp, i, j, x: x["table"][:, xp.clip(j - i, -3, 3)],
    "lowest": lambda xp, i, j, x: xp.where((i % 4 > 0) & (j % 3 > 0), 0.0, LOWEST),
}
MESHES = [(1,), (2,), (3,), (4,), (2, 2), (2, 3), (8,)]
FLOATS = ["q", "k", "v", "slopes", "dense", "each", "table", "scale", "softcap"]


class Case:
    def __init__(self, seed, dtypes, meshes=MESHES, longest=24, sizes=(1, 3, 4, 8)):
        rng = self.rng = random.Random(seed)
        self.seed, self.dtype = seed, np.dtype(rng.choice(dtypes))
        b, h, g = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3]), rng.choice([1, 2, 4])
        s = rng.choice([1, 2, *(rng.randint(1, longest) for _ in range(4))])
        self.causal = rng.random() < 0.4
        t = s if self.causal or rng.random() < 0.3 else rng.randint(1, longest)
        d = rng.choice(sizes)
        e = rng.choice([d, d, *sizes])
        self.masks = rng.sample(sorted(MASKS), rng.choice([0, 1, 1, 2]))
        self.biases = rng.sample(sorted(BIASES), rng.choice([0, 0, 1, 2]))
        self.scale = rng.choice([None, None, "scale", -0.3])
        self.softcap = rng.choice([None, None, None, 1.5, "softcap"])
        self.dropout = rng.choice([0.0, 0.0, 0.0, 0.25])
        if self.dropout and not (self.masks or self.biases):
            self.softcap = 1.5  # or cuDNN would draw its own numbers
        self.scores, data = (b, h * g, s, t), np.random.default_rng(seed)
        shapes = {
            "q": (b, h * g, s, d),
            "k": (b, h, t, d),
            "v": (b, h, t, e),
            "g": (b, h * g, s, e),
        }
        self.arrays = {name: data.normal(size=n).astype(self.dtype) for name, n in shapes.items()}
        wide = np.float64 if self.dtype == np.float64 else np.float32
        self.arrays |= {
            "slopes": data.random(h * g).astype(wide),
            "dense": data.normal(size=[rng.choice([1, n, n]) for n in self.scores]).astype(wide),
            "each": data.normal(size=(b, t)).astype(wide),
            "table": data.normal(size=(h * g, 7)).astype(wide),
            "scale": np.array(d**-0.5 * data.uniform(0.5, 1.5), wide),
            "softcap": np.array(data.uniform(1, 3), wide),
            "width": np.array(rng.randint(1, t)),
            "lengths": data.integers(0, t + 1, b),
            "rows": np.sort(data.integers(0, 4, (b, s))),
            "columns": np.sort(data.integers(0, 3, (b, t))),
            "keep": data.random([rng.choice([1, n, n]) for n in self.scores]) < 0.6,
            "wider": data.random((s + 1, t + 2)) < 0.8,
        }
        shape = rng.choice(meshes)
        self.mesh = random_mesh(rng, shape, math.prod(shape))
        self.specs = self._specs()

    def _specs(self):
        """Mostly with the sequence cut, which is the hard case."""
        rng, mesh = self.rng, self.mesh
        specs = {name: random_spec(rng, mesh, x.shape, 0) for name, x in self.arrays.items()}
        if rng.random() < 0.7:
            axes = rng.sample(mesh.axes, len(mesh.axes))
            lead = [None, None]
            if axes[1:] and rng.random() < 0.6:
                lead[rng.randrange(2)] = axes.pop()
            for name in rng.choice(["qkvg", "qkvg", "qkvg", "kv", "qg"]):
                cuts = [random_cut(rng, axis, self.arrays[name].shape[2], 0.15) for axis in axes]
                specs[name] = (*lead, tuple(cuts), None)
        return specs

    def __repr__(self):
        shown = {k: v for k, v in vars(self).items() if k not in ("arrays", "rng", "specs")}
        return f"Case({shown}, {[self.specs[name] for name in 'qkv']})"

    def mask(self, xp, x):
        i, j = xp.arange(self.scores[2])[:, None], xp.arange(self.scores[3])
        keep = bias = None
        for name in self.masks:
            keep = MASKS[name](xp, i, j, x) if keep is None else keep & MASKS[name](xp, i, j, x)
        for name in self.biases:
            bias = BIASES[name](xp, i, j, x) + (0 if bias is None else bias)
        if keep is None or bias is None:
            return bias if keep is None else keep
        return xp.where(keep, bias, -math.inf)

    def ours(self, floats, others):
        x = floats | others
        scale, softcap = x.get(self.scale, self.scale), x.get(self.softcap, self.softcap)
        options = self.causal, scale, self.mask(ops, x), self.dropout, 7, softcap
        return ops.attention(x["q"], x["k"], x["v"], *options)

    def run(self):
        x = {
            name: fuser.shard(own, self.mesh, self.specs[name]) for name, own in self.arrays.items()
        }

        def both(floats, others):
            result, pullback = fuser.vjp(lambda own: self.ours(own, others), floats)
            return result, pullback(others["g"])[0]

        return fuser.jit(both)({name: x.pop(name) for name in FLOATS}, x)

    def _kept(self):
        """Attention's dropout draws what `ops.dropout` of the weights would."""
        draw = fuser.jit(lambda: ops.dropout(ops.ones(self.scores, np.float64), self.dropout, 7))
        return torch.tensor(draw().gather()) if self.dropout else 1

    def oracle(self):
        x = {
            name: torch.tensor(own.astype(np.float64) if name in (*FLOATS, "g") else own)
            for name, own in self.arrays.items()
        }
        floats = [x[name].requires_grad_() for name in FLOATS]
        k, v = (x[name].repeat_interleave(self.scores[1] // x[name].shape[1], 1) for name in "kv")
        scores = x["q"] @ k.mT * x.get(self.scale, self.scale or k.shape[3] ** -0.5)
        if self.softcap:
            cap = x.get(self.softcap, self.softcap)
            scores = cap * torch.tanh(scores / cap)
        if (mask := self.mask(torch, x)) is not None:
            scores = scores + (
                torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
            )
        if self.causal:
            scores = torch.where(torch.ones(self.scores[2:]).tril() > 0, scores, -math.inf)
        seen = (scores > -math.inf).any(-1, keepdim=True)
        result = (torch.where(seen, scores, 0).softmax(-1) * seen * self._kept()) @ v
        grads = torch.autograd.grad(result, floats, x["g"], materialize_grads=True)
        return result.detach().numpy(), dict(zip(FLOATS, (g.numpy() for g in grads), strict=True))

    def check(self):
        wanted, gradients = self.oracle()
        tolerance = TOLERANCE[self.dtype.name]

        def rank():
            result, grads = self.run()
            assert result.dtype == self.dtype
            assert_matches(result, wanted)
            for name, own in gradients.items():
                # A gradient whose terms cancel is held to the size of those terms.
                got, floor = grads[name].gather(), np.linalg.norm(gradients["v"]) * (name != "v")
                assert got.dtype == self.arrays[name].dtype
                own = np.append(own, floor)
                assert_close(np.append(got.astype(np.float64), floor), own, tolerance)

        try:
            run_ranks(self.mesh.size, rank)
        except Exception as error:
            error.add_note(repr(self))
            raise


HALVES = [BF16, np.float16]


def vary_the_plan(patch, seed):
    """Small cases would all run in one block, and in the same way. This draws among the others."""

    def drawn(choice, chunks):
        rng = random.Random(seed)
        shares = rng.choice([None, *choice.candidates((1, 2, 3))])
        is_whole = shares and shares.queries.stripes == 1 and rng.random() < 0.5
        return shares._replace(chunks_backward=False) if is_whole else shares

    patch.setattr(sharing_out.Choice, "best", drawn)
    if seed % 3:
        patch.setattr(shares, "TILE", 2)
        patch.setattr(shares, "TILES_TO_PAD", 1)
    if seed % 2:
        for name, value in (
            ("SCORES_OF_ARRAYS", 1),
            ("SCORES_OF_VIEWS", 1),
            ("FEWEST_QUERIES", 16),
        ):
            patch.setattr(attention_blocks, name, value)
