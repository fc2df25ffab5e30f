"""What a scheduler needs in order to use `headers/tiles.cuh`."""

from collections.abc import Sequence

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Pointer, TensorMap
from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.values import stored_type
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.layout import VECTOR_BYTES, Layout

TILE_ARCH = 90  # later GPUs have other tensor cores
SLAB_ROW_BYTES = 128
SLAB_ALIGNMENT = 1024
WARP_GROUP = 128  # threads
_MOST_AXES = 4
_LONGEST = 2**30  # of an axis, so that no coordinate of a box overflows
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def use_tiles(out: Printer, dtype: DType, *columns: int) -> None:
    """Gives a kernel the header, and `multiply` for results with each of these widths."""
    out.include(header("tiles"))
    for count in columns:
        out.include(_tensor_core(dtype, count))


def _tensor_core(dtype: DType, columns: int) -> str:
    """The instruction names each register, so no template can write it for all widths."""
    count, kind = columns // 2, _PTX_TYPES[dtype.name]
    registers = ", ".join(f"%{i}" for i in range(count))
    results = ", ".join(f'"+f"(d[{i}])' for i in range(count))

    def body(operands: str, *constraints: str) -> str:
        operands = operands.format(*(f"%{count + 1 + i}" for i in range(len(constraints))))
        instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
        return (
            f'    asm volatile("{{.reg .pred adds; setp.ne.u32 adds, %{count}, 0; {instruction}"\n'
            f'        " {{{registers}}}, {operands};}}"\n'
            f'        : {results}\n        : "r"(int(adds)), {", ".join(constraints)});'
        )

    flags = '"n"(int(A_TRANSPOSED))', '"n"(int(B_TRANSPOSED))'
    words = [f'"r"(a[{i}])' for i in range(4)]
    lines = [
        "#ifndef FUSER_HOST",
        f"template <> struct TensorCore<{stored_type(dtype)}, {columns}> {{",
        "  template <bool A_TRANSPOSED, bool B_TRANSPOSED>",
        "  DEVICE void from_shared(float* d, uint64 a, uint64 b, bool adds) {",
        body("{}, {}, adds, 1, 1, {}, {}", '"l"(a)', '"l"(b)', *flags),
        "  }",
        "  template <bool B_TRANSPOSED>",
        "  DEVICE void from_registers(float* d, const uint32* a, uint64 b, bool adds) {",
        body("{{{}, {}, {}, {}}}, {}, adds, 1, 1, {}", *words, '"l"(b)', flags[1]),
        "  }\n};\n#endif\n",
    ]
    return "\n".join(lines)


def can_map(layout: Layout, dtype: DType) -> bool:
    """Whether the copy engine can walk this layout, with its last axis as a slab's row."""
    *outer, (length, step) = zip(layout.shape, layout.strides, strict=True)
    steps = [stride * dtype.itemsize for extent, stride in outer if extent > 1]
    return (
        len(layout.shape) <= _MOST_AXES
        and (step == 1 or length == 1)
        and all(0 < extent <= _LONGEST for extent in layout.shape)
        and all(0 < own < 2**40 and own % VECTOR_BYTES == 0 for own in steps)
        and layout.offset * dtype.itemsize % VECTOR_BYTES == 0
    )


def tensor_map(
    indexer: Indexer, place: int, dtype: DType, layout: Layout, box: Sequence[int]
) -> str:
    """The name of a new kernel parameter, through which boxes of a tensor move to and from slabs.

    `layout` views the buffer of one of the kernel's places. `box` has the extents along its last
    axes, each at most 256, and ends in one slab's row. Coordinates count from the last axis back.
    """
    assert can_map(layout, dtype) and box[-1] * dtype.itemsize == SLAB_ROW_BYTES

    def from_last(values: Sequence[int], filler: int) -> tuple[int, ...]:
        return (*values[::-1], *[filler] * (_MOST_AXES - len(values)))

    steps = zip(layout.shape, layout.strides, strict=True)
    strides = [stride * dtype.itemsize if n > 1 else VECTOR_BYTES for n, stride in steps]
    argument = TensorMap(
        Pointer(place, layout.offset * dtype.itemsize),
        dtype,
        from_last(layout.shape, 1),
        from_last(strides, VECTOR_BYTES)[1:],
        from_last(box, 1),
    )
    return indexer.parameter("const __grid_constant__ TensorMap", argument).form
