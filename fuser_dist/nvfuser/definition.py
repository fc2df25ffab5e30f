"""`FusionDefinition`: a program's inputs and outputs, and the ways to run it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from fuser_dist.errors import ShapeError, TraceError, public
from fuser_dist.nvfuser import ops
from fuser_dist.nvfuser.axes import ONE, Axis
from fuser_dist.nvfuser.enums import DataType, stored_as
from fuser_dist.nvfuser.executor import Result, executor_of
from fuser_dist.nvfuser.multidevice import Sharding
from fuser_dist.nvfuser.ops.shapes import slowest_first
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fuser_dist.nvfuser.tensor_view import TensorView, as_tensor
from fuser_dist.nvfuser.transcript import recorded, source_of
from fuser_dist.nvfuser.validation import validate
from fuser_dist.nvfuser.values import Fusion, Output, Val, defining, type_of
from fuser_dist.ops.arguments import as_axes, as_ints
from fuser_dist.torch.tensors import backend_device


class LastExecution:
    """`fd.fec`."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._outputs = [(result.mesh, result.cut_on) for result in results]

    def get_output_shardings(self) -> list[Sharding]:
        return [Sharding(mesh, cut_on) for mesh, cut_on in self._outputs if mesh is not None]


class FusionDefinition:
    def __init__(self) -> None:
        self.fusion = Fusion()
        self.ops = ops

    def __enter__(self) -> Self:
        self._defining = defining.set(self.fusion)
        return self

    def __exit__(self, *error: object) -> None:
        defining.reset(self._defining)

    def __repr__(self) -> str:
        """Python source for `nvfuser_fusion(fd)`, which makes this definition again."""
        return source_of(self.fusion)

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """`(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`, or
        `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`."""
        second = args[1] if len(args) > 1 and isinstance(args[1], Sequence) else ()
        has_strides = any(entry is not None and not isinstance(entry, bool) for entry in second)
        if has_strides or kwargs.keys() & {"sizes", "strides", "static_sizes"}:
            return self._from_strides(*args, **kwargs)
        return self._from_shape(*args, **kwargs)

    @partial(recorded, name="fd.define_tensor")
    @public
    def _from_shape(
        self,
        shape: Sequence[int],
        contiguity: Any = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView:
        sizes = as_ints(shape, "define_tensor: shape")
        if min(sizes, default=0) < -1:
            raise ShapeError(f"define_tensor: the sizes {sizes} must be -1 or more")
        if is_cpu and sizes:
            raise ShapeError(f"define_tensor: is_cpu needs the shape [], got {sizes}")
        ranks = as_axes(stride_order, len(sizes), "define_tensor: stride_order")
        order = slowest_first(ranks) if ranks else list(range(len(sizes)))
        flags = [contiguity] * len(sizes) if isinstance(contiguity, bool) else list(contiguity)
        if not len(order) == len(flags) == len(sizes):
            raise ShapeError(
                f"define_tensor: contiguity {contiguity} and stride_order {stride_order} "
                f"need one entry for each axis of the shape {sizes}"
            )
        axes = [
            ONE if n == 1 else Axis(None if n < 0 else n, flags[order.index(i)] is None)
            for i, n in enumerate(sizes)
        ]
        stored_as(dtype)
        tensor = TensorView(self.fusion, dtype, axes)
        tensor.layout, tensor.is_view = lambda: order, True
        self.fusion.add_input(tensor)
        return tensor

    @public
    def _from_strides(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView:
        if len(sizes) != len(strides):
            raise ShapeError(f"define_tensor: the sizes {sizes} do not match the strides {strides}")
        # A broadcast axis has no place in memory, so it keeps its own.
        real = [i for i, n in enumerate(sizes) if n != 1 and strides[i]]
        by_stride = iter(sorted(real, key=lambda i: -strides[i]))
        order = [next(by_stride) if i in real else i for i in range(len(sizes))]
        shape = [n if static_sizes or n == 1 else -1 for n in sizes]
        ranks = [len(order) - 1 - order.index(i) for i in range(len(order))]
        return self._from_shape(shape, [i in real or None for i in order], dtype, is_cpu, ranks)

    @public
    def from_pytorch(self, tensor: Any, static_sizes: bool = False) -> TensorView:
        if tensor.ndim and tensor.is_cpu and backend_device().type != "cpu":
            raise ValueError(
                "from_pytorch: on the cuda backend only a 0-d tensor may be on the CPU"
            )
        dtype = torch_dtype_to_nvfuser_dtype(tensor.dtype)
        return self._from_strides(tensor.shape, tensor.stride(), dtype, static_sizes)

    @partial(recorded, name="fd.define_scalar")
    @public
    def define_scalar(self, value: Any = None, dtype: DataType | None = None) -> Val:
        """A constant, or without a value an input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        dtype = None if dtype is DataType.Null else dtype
        if value is None:
            result = Val(self.fusion, dtype or DataType.Double)
            self.fusion.add_input(result)
            return result
        dtype = dtype or type_of(value, "define_scalar")
        number = {"b": bool, "i": int}.get(stored_as(dtype).kind, float)(value)
        result = Val(self.fusion, dtype, lambda: number)
        result.constant = number
        return result

    @public
    def define_vector(self, size: int) -> list[Val]:
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    @partial(recorded, name="fd.add_output")
    @public
    def add_output(self, output: TensorView, alias_input: TensorView | None = None) -> None:
        if as_tensor(output, "add_output").fusion is not self.fusion:
            raise TraceError("add_output: the tensor belongs to another FusionDefinition")
        if (
            alias_input is not None
            and as_tensor(alias_input, "add_output") not in self.fusion.arguments
        ):
            raise TraceError(f"add_output: alias_input must be an input, got {alias_input}")
        self.fusion.results.append(Output(output, alias_input))
        self.fusion.edits += 1

    @public
    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Any = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[Any]:
        """This rank's shard of each output. The options change nothing."""
        outputs, results = executor_of(self.fusion)(inputs, device)
        self.fec = LastExecution(results)
        return outputs

    @public
    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        device: Any = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Without references, it compares with the ops evaluated one by one on the whole inputs."""
        outputs, results = validate(executor_of(self.fusion), inputs, reference_outputs, device)
        self.fec = LastExecution(results)
        return outputs
