"""PyTorch's modules, tensors and DTensors on our plans."""

from importlib.metadata import entry_points

import torch

from fuser_dist.torch.autograd import function
from fuser_dist.torch.backend import compile_graph
from fuser_dist.torch.dtensors import from_dtensor, to_dtensor
from fuser_dist.torch.parallel import parallelize

__all__ = ["from_dtensor", "function", "parallelize", "to_dtensor"]

# In a checkout that is not installed, this import stands in for the entry point.
if not entry_points(group="torch_dynamo_backends", name="fuser_dist"):
    torch._dynamo.register_backend(compile_graph, "fuser_dist")
