"""What each ATen op means in our ops. Importing the families fills the table."""

from fuser_dist.torch.aten import elementwise, indexing, layers, reductions, shapes

__all__ = ["elementwise", "indexing", "layers", "reductions", "shapes"]
