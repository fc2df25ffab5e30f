"""Arrays of other libraries, as NumPy arrays."""

from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import BFLOAT16, E4M3, E5M2, DType, as_dtype

_HOST_DEVICES = (1, 3)  # DLPack's plain and pinned host memory
_EXTENDED = {f"torch.{dtype.name}": dtype for dtype in (BFLOAT16, E4M3, E5M2)}


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__")


def is_on_gpu(array: Any) -> bool:
    if is_tensor(array):
        return bool(array.is_cuda)
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] not in _HOST_DEVICES


def is_tensor(array: Any) -> bool:
    """Whether it is PyTorch's."""
    return hasattr(array, "detach")


def detached(array: Any, what: str = "the array") -> Any:
    """A tensor outside autograd whose memory holds its values. Other arrays stay as they are."""
    if not is_tensor(array):
        return array
    import torch  # it is loaded, since this is one of its tensors

    if array.layout is not torch.strided or array.is_nested or array.is_quantized:
        raise ShapeError(f"{what} is no dense array of numbers: pass its .to_dense()")
    # A subclass that computes for itself may have no memory.
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if hasattr(array, "wait"):  # the result of a collective
            return detached(array.wait(), what)
        remedy = "fuser_dist.torch.from_dtensor" if hasattr(array, "to_local") else "a plain tensor"
        raise ShapeError(
            f"{what} is a {type(array).__name__}, which is no dense array of numbers: use {remedy}"
        )
    if array.is_meta or not torch._C._has_storage(array):
        raise ShapeError(f"{what} has no data, like a tensor on 'meta' or inside torch.func")
    if array._is_zerotensor():  # autograd's zeros, which have no memory
        return torch.zeros(array.shape, dtype=array.dtype, device=array.device)
    # `z.conj().imag` only notes that it is negated.
    return array.detach().resolve_neg() if array.is_neg() else array.detach()


def as_bits(tensor: Any) -> tuple[Any, DType | None]:
    """A PyTorch tensor of a dtype from `ml_dtypes` as integers on the same memory, and that dtype.

    DLPack carries none of them to NumPy, and no 8-bit one to CuPy. Other arrays get None.
    """
    dtype = _EXTENDED.get(str(getattr(tensor, "dtype", None)))
    if dtype is None:
        return tensor, None
    import torch  # it is loaded, since this is one of its tensors

    return tensor.view(torch.uint8 if dtype.itemsize == 1 else torch.int16), dtype


def on_host(array: Any, what: str = "the array") -> np.ndarray:
    """A NumPy array of a supported dtype, on the same memory if that is the host's."""
    if hasattr(array, "filled"):
        raise ShapeError(f"{what} is masked, and the mask would be lost: pass its .filled(value)")
    try:
        result = _as_numpy(detached(array, what))
    except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
        raise ShapeError(f"{what} is no dense array of numbers: {error}") from None
    return result.astype(as_dtype(result.dtype, f"the dtype of {what}"), copy=False)


def _as_numpy(array: Any) -> np.ndarray:
    if is_tensor(array):
        tensor, dtype = as_bits(array.cpu())
        array = tensor.numpy() if dtype is None else tensor.numpy().view(dtype)
    return np.asarray(array.get() if is_on_gpu(array) and hasattr(array, "get") else array)
