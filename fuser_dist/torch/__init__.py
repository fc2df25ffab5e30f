"""PyTorch's tensors and DTensors as arguments and results, and jitted functions under autograd."""

from fuser_dist.torch.autograd import function
from fuser_dist.torch.dtensors import from_dtensor, to_dtensor

__all__ = ["from_dtensor", "function", "to_dtensor"]
