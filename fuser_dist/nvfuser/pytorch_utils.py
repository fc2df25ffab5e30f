"""PyTorch's dtypes as nvFuser's, and back."""

from typing import Any

import torch

from fuser_dist.errors import ShapeError
from fuser_dist.nvfuser.enums import DataType

_OF_PYTHON_TYPE = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}


def torch_dtype_to_nvfuser_dtype(dtype: Any) -> DataType:
    """Of a PyTorch dtype, or of the type of a Python number."""
    try:
        return _OF_PYTHON_TYPE.get(dtype) or DataType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise ShapeError(f"no DataType stands for {dtype}") from None


def nvfuser_dtype_to_torch_dtype(dtype: DataType) -> Any:
    return torch.int64 if dtype is DataType.Index else getattr(torch, dtype.value)
