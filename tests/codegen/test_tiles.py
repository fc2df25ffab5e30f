"""The tile instructions that no product uses. On a GPU this holds their host twins to the truth."""

from dataclasses import dataclass

import numpy as np

from fuser_dist.codegen.generated_op import GeneratedOp
from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.segment import Frame, Segment
from fuser_dist.codegen.tile_instructions import SLAB_ALIGNMENT, tensor_map, use_tiles
from fuser_dist.ir.dtypes import FLOAT32
from fuser_dist.ir.factors import Rule, dims
from fuser_dist.mesh.parallel_type import ParallelType
from fuser_dist.ops.tensor_view import apply_all
from tests.codegen.kernel_checks import check
from tests.support import BF16

BODY = """
const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
char *const x = SLABS, *const y = x + 8192, *const halves = y + 2 * 8192, *const floats = halves + 8192;
if (threadIdx.x == 0) init_barrier(BARRIER, 1), publish_barriers();
__syncthreads();
if (threadIdx.x == 0) {
  arrive_expecting(BARRIER, 3 * 8192);
  load_box(x, X, BARRIER, 0, 0);
  load_box(y, Y, BARRIER, 0, 0), load_box(y + 8192, Y, BARRIER, 64, 0);
}
wait_for(BARRIER, 0);

uint32 words[16];
float sums[64];
for (int i = 0; i < 4; ++i) load_fragment(words + 4 * i, x + swizzled(row, i * 32 + lane / 16 * 16));
open_products();
for (int i = 0; i < 4; ++i) multiply<bfloat16, true>(sums, words + 4 * i, describe(y + i * 2048, 8192), i > 0);
close_products(), wait_for_products<0>(), pin(sums);

for (int i = 0; i < 4; ++i)
  store_fragment(halves + swizzled(row, i * 32 + lane / 16 * 16), Pack<bfloat16, 8>::of(sums + 8 * i).words);
for (int i = 0; i < 16; ++i) {
  const int own = threadIdx.x / 32 * 16 + lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
  *(float*)(floats + swizzled(own, column * 4)) = sums[48 + i];
}
fence_shared_for_tiles();
if (threadIdx.x >= 32) signal_some(1, 128);
else sync_some(1, 128);
if (threadIdx.x == 0) {
  store_box(HALVES, halves, 0, 0), store_box(FLOATS, floats, 0, 0), close_stores(), wait_for_stores<0>();
  add_box(FLOATS, floats, 0, 0), close_stores(), wait_for_stores<0>();
}
"""  # noqa: E501


@dataclass(frozen=True)
class OneTile(GeneratedOp):
    """Of `x @ y`: the first 64 columns, and twice the last 32 in float32."""

    def infer(self, x, y):
        return [((x.shape[0], 64), x.dtype), ((x.shape[0], 32), FLOAT32)]

    def rule(self, x, y):
        extents = {"m": x[0], "k": x[1], "n": y[1], "first": 64, "last": 32}
        results = dims("m", "first"), dims("m", "last")
        return Rule((dims("m", "k"), dims("k", "n")), results, extents, frozenset(extents))

    def code(self, node, layouts, target):
        ends = node.inputs, node.outputs
        segment = Segment("tile", Frame((), ()), (), (node,), *ends, frozenset(), ())
        out, nest = Printer(Indexer(segment, layouts, 1)), LoopNest.over(None, thread=128)
        nest.axes[0].parallelize(ParallelType.TIDx)
        use_tiles(out, node.inputs[0].dtype, 128)
        names = {"SLABS": out.shared("char", 5 * 8192, SLAB_ALIGNMENT)}
        names["BARRIER"] = out.shared("Barrier", 8)
        for tensor, name in zip(out.indexer.places, ("X", "Y", "HALVES", "FLOATS"), strict=True):
            place, box = out.indexer.places[tensor], (64, 128 // tensor.dtype.itemsize)
            names[name] = tensor_map(out.indexer, place, tensor.dtype, layouts[place], box)
        out.line(*(f"auto& {name} = {own};" for name, own in names.items()), BODY)
        return Code((out.launch("tile", nest),))


def test_fragments_register_operands_and_stores_of_boxes():
    """Small integers keep every sum exact."""
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-2, 3, shape).astype(BF16) for shape in ((50, 56), (56, 128)))

    def oracle(x, y):
        return (x @ y)[:, :64], 2 * (x @ y)[:, 96:]

    check(lambda x, y: tuple(apply_all(OneTile(), x, y)), oracle, x, y, tolerance=1e-9)
