"""The ops. Each takes any sharding of its operands and gives the single-device answer."""

from fuser_dist.ops import creation, placement, pointwise
from fuser_dist.ops.attending import attention
from fuser_dist.ops.contraction import grouped_mm, linear, matmul
from fuser_dist.ops.creation import arange, full, full_like, ones, ones_like, tril, triu, zeros, zeros_like
from fuser_dist.ops.elementwise import abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign, cos, cosh, divide, equal, erf, exp, expm1, floor, floor_divide, greater, greater_equal, hypot, imag, isfinite, isinf, isnan, less, less_equal, log, log1p, log2, log10, logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, nextafter, not_equal, positive, pow, real, reciprocal, relu, remainder, round, rsqrt, sigmoid, sign, signbit, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where
from fuser_dist.ops.indexing import dynamic_slice, dynamic_update_slice, embedding, scatter, scatter_add, take, take_along_axis
from fuser_dist.ops.neural import cross_entropy, gelu, layer_norm, log_softmax, rms_norm, silu, softmax
from fuser_dist.ops.placement import reshard
from fuser_dist.ops.pointwise import astype, stop_gradient
from fuser_dist.ops.random import dropout, normal, uniform
from fuser_dist.ops.reduction import all, any, argmax, argmin, max, mean, min, prod, std, sum, var
from fuser_dist.ops.shape import broadcast_to, expand_dims, matrix_transpose, moveaxis, permute_dims, reshape, squeeze
from fuser_dist.ops.slicing import concat, getitem, pad, stack
from fuser_dist.ops.sorting import argsort, cumulative_sum, sort, topk
