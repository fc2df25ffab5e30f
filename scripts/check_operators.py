"""Runs PyTorch's own operator samples through the translator, and compares with eager mode.

    python scripts/check_operators.py [--dtypes float64 int64] [--samples 8] [--only NAME ...]

It prints each wrong sample, and then how many operators are translated. Gradients are compared in
float64. The status is 1 if anything is wrong.
"""

import argparse
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser_dist.torch.captured import Captures, Placing

RIGHT, LACKING = "right", "lacking"
HALVES = (torch.float16, torch.bfloat16)
TOLERANCE = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def full_name(op):
    return ".".join(filter(None, [op.name, op.variant_test_name]))


def operators():
    """All but those whose results are left unwritten, and those that need a GPU's compiler."""
    return [op for op in op_db if "empty" not in op.name and "jiterator" not in op.name]


def cloned(tree):
    def clone(x):
        copy = x.detach().clone()
        if x.layout == torch.strided and 0 not in x.stride():
            copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(
                copy
            )
        return copy.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, clone, tree)


def gradients(results, arguments):
    inputs = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    outputs = [x for x in tree_leaves(results) if torch.is_tensor(x) and x.requires_grad]
    if not inputs or not outputs:
        return [torch.zeros_like(x) for x in inputs]
    seeds = [torch.arange(1, x.numel() + 1).view(x.shape).sin().to(x) for x in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, materialize_grads=True)


def compare(got, wanted):
    """Floats within the tolerance of the largest finite value, and all else exactly."""
    for a, b in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        tolerance = TOLERANCE.get(getattr(b, "dtype", None), 0)
        if tolerance and b.numel():
            scale = b.detach().nan_to_num(0, 0, 0).abs().max().clamp(1e-2, 1e4).item()
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        elif torch.is_tensor(b):
            torch.testing.assert_close(a, b, equal_nan=True)
        else:
            assert a == b, (a, b)


def check(op, sample, verbose):
    """RIGHT, LACKING, what is wrong, or None if eager mode itself refuses the sample."""

    def call(_, arguments):
        return op(arguments[0], *arguments[1], **arguments[2])

    given = sample.input, sample.args, sample.kwargs
    ours, theirs = cloned(given), cloned(given)
    try:
        wanted = call(None, theirs)
    except Exception:
        return None
    try:
        captured, tensors = Captures(call, Placing(), full_name(op)).find(ours)
    except Exception as error:  # the backend would leave the call to PyTorch
        if verbose:
            print(f"{full_name(op)}: {error!r:.200}")
        return LACKING
    stage = "values"
    try:
        got = captured(tensors)
        if captured.is_random:
            compare(*(tree_map_only(torch.Tensor, torch.zeros_like, x) for x in (got, wanted)))
            return RIGHT
        if op.name in ("sort", "argsort", "topk") and not sample.kwargs.get("stable"):
            got, wanted = (picked(op, x, theirs) for x in (got, wanted))
        try:
            compare(got, wanted)
        except AssertionError:
            # Eager mode may round each step to half precision, so float64 has the last word.
            if not any(getattr(x, "dtype", None) in HALVES for x in tree_leaves(wanted)):
                raise
            wide = tree_map_only(
                torch.Tensor, lambda x: x.double() if x.dtype in HALVES else x, given
            )
            exact = zip(tree_leaves(call(None, cloned(wide))), tree_leaves(wanted), strict=True)
            compare(got, [a.to(b.dtype) for a, b in exact])
        compare(
            [x for x in tree_leaves(ours) if torch.is_tensor(x)],
            [x for x in tree_leaves(theirs) if torch.is_tensor(x)],
        )
        stage = "gradients"
        try:
            wanted_grads = gradients(wanted, theirs)
        except RuntimeError:
            return RIGHT
        compare(gradients(got, ours), wanted_grads)
    except Exception as error:
        return f"{stage}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return RIGHT


def picked(op, result, arguments):
    """The order of ties is not specified, so only the values count, and not their order in topk."""
    x, args, options = arguments
    dim = args[op.name == "topk"] if len(args) > (op.name == "topk") else options.get("dim", -1)
    values = x.gather(dim, result) if op.name == "argsort" else result[0]
    return values.sort(dim).values if op.name == "topk" else values


def run(chosen, dtypes, most_samples, device="cpu", verbose=False):
    """Counts of each operator's outcomes, and a line for each wrong sample."""
    outcomes, wrong = {}, []
    for op in chosen:
        counts = outcomes[full_name(op)] = Counter()
        for dtype in filter(op.supported_dtypes(device).__contains__, dtypes):
            grad = dtype == torch.float64 and op.supports_autograd
            torch.manual_seed(0)
            samples = list(op.sample_inputs(device, dtype, requires_grad=grad))
            for sample in random.Random(0).sample(samples, min(most_samples, len(samples))):
                with warnings.catch_warnings(action="ignore"):
                    outcome = check(op, sample, verbose)
                if outcome not in (RIGHT, LACKING, None):
                    wrong.append(f"{full_name(op)} {dtype} {outcome}\n    {sample.summary()[:400]}")
                    print(wrong[-1], flush=True)
                counts[outcome if outcome in (RIGHT, LACKING, None) else "wrong"] += 1
    return outcomes, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtypes", nargs="+", default=["float64", "bfloat16", "int64", "bool"])
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="of each op and dtype")
    parser.add_argument("--only", nargs="+", help="names of operators")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--verbose", action="store_true", help="say why a sample is left out")
    given = parser.parse_args()
    chosen = [
        op for op in operators() if not given.only or {op.name, full_name(op)} & {*given.only}
    ]
    dtypes = [getattr(torch, name) for name in given.dtypes]
    outcomes, wrong = run(chosen, dtypes, given.samples, given.device, given.verbose)

    tried = {name: own for name, own in outcomes.items() if set(own) - {None}}
    none = [name for name, own in tried.items() if not own[RIGHT]]
    some = [name for name, own in tried.items() if own[RIGHT] and own[LACKING]]
    total = sum(tried.values(), Counter())
    print(f"In part: {' '.join(some)}\nNot at all: {' '.join(none)}")
    print(
        f"Of {len(tried)} operators, {len(tried) - len(none) - len(some)} are translated for all "
        f"samples and {len(some)} for some. Samples: {total[RIGHT]} right, {total[LACKING]} left "
        f"to PyTorch, {len(wrong)} wrong."
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
