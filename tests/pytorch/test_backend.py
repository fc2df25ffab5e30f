"""`torch.compile(backend="fuser_dist")` against eager mode."""

import copy
import gc
import logging
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fuser_dist.torch  # noqa: F401  (a checkout has no entry point)
from fuser_dist.frontend.compiled import Compiled
from fuser_dist.frontend.session import current_session
from tests.models.hub import require_hub
from tests.pytorch.families import (
    DEVICE,
    FAMILIES,
    assert_same,
    build,
    example,
    outcome,
    require_all,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("error:fuser_dist lacks")


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """The plans that the test runs, in order."""
    torch._dynamo.reset()
    # With pytest's handlers on this logger, Dynamo would write out all that it does.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    ran, run = [], Compiled.run
    monkeypatch.setattr(Compiled, "run", lambda own, *a: ran.append(own.plan) or run(own, *a))
    return ran


def compiled(f, **options):
    return torch.compile(f, backend="fuser_dist", **options)


def randn(*shape, seed=0, dtype=torch.float64):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return values.to(DEVICE)


def agree(f, *shapes, twin=None):
    """Results, the arguments afterwards, and gradients."""

    def run(function):
        leaves = [randn(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
        given = [x.clone() for x in leaves]
        results = [x for x in tree_leaves(function(*given)) if torch.is_tensor(x)] + given
        sum(x.sin().sum() for x in results if x.requires_grad).backward()
        return results, [x.requires_grad for x in results], [x.grad for x in leaves]

    torch.testing.assert_close(run(twin or compiled(f)), run(f))


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, plans):
    model, given = build(family)
    assert_same(outcome(compiled(model), given), outcome(model, given))
    assert len(plans) >= 2


def test_pretrained_bert_and_smollm():
    require_all()
    require_hub()
    for name, kind in (
        ("google-bert/bert-base-uncased", transformers.AutoModel),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    ):
        model = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(
            "Hello there", return_tensors="pt"
        )
        with torch.no_grad():
            got, wanted = (f(**tokens.to(DEVICE))[0] for f in (compiled(model), model))
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_changing_shapes_and_numbers():
    def f(x, scale, count):
        return (x.reshape(-1, x.shape[1] // 2) * scale)[:count].sum(0), x.shape[0] * 2

    twin = compiled(f)
    for rows, scale in ((3, 0.5), (5, 1.5), (8, 2.5), (5, 0.5)):
        x = randn(rows, 2 * rows)
        torch.testing.assert_close(twin(x, scale, rows - 1), f(x, scale, rows - 1))


def test_buffers_tied_weights_and_unused_parameters():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4)
            self.first, self.second, self.spare = (nn.Linear(4, 4) for _ in range(3))
            self.second.weight = self.first.weight

        def forward(self, x):
            x = F.max_pool2d(self.norm(self.conv(x)).relu_(), 2).mean((2, 3))
            return self.second(self.first(x).tanh()), self.spare(x)

    theirs = Net().to(DEVICE, torch.float64)
    ours = copy.deepcopy(theirs)
    for model in (theirs, compiled(ours)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model.train(step < 2)(randn(3, 2, 8, 8, seed=step))[0].square().sum().backward()
            optimizer.step()
    assert ours.spare.weight.grad is None and ours.norm.num_batches_tracked == 2
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def write_to_views(x, y):
    z = x * 2
    row, flipped = z[1], z.T
    z[:, ::2] += y[:, ::2]
    flipped[0] = y[:, 1].exp()
    z.diagonal().mul_(3)
    z.view(-1)[5:7].zero_()
    z[z > 1] = 0.25
    return row * 1, flipped + 1, z.unsqueeze_(0)


def write_to_arguments(x, y):
    x[0].add_(y[1])
    y.mul_(2)
    return x.sin(), y[1:], x


def hide_from_autograd(x, y):
    z = x * y
    with torch.no_grad():
        z.clamp_(-0.5, 0.5)
        scale = z.abs().max()
    w = x + 1
    w.detach().add_(y.detach())
    return z / scale, w.square(), scale, x.detach()


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, factor):
        ctx.save_for_backward(y)
        ctx.factor = factor
        return x.round() * y, x + y

    @staticmethod
    def backward(ctx, first, second):
        return (first + second).clamp(-0.5, 0.5) * ctx.factor, first * ctx.saved_tensors[0], None


def own_backward(x, y):
    return Rounded.apply(x * 3, y, 2.0)


def graph_break(x, y):
    z = (x @ y.T).transpose(0, 1)
    torch._dynamo.graph_break()
    return z.T.view(-1).cos() if z.sum() > 0 else z.T.view(-1).exp()


def recomputed(x, y):
    inner = checkpoint(lambda a: (a @ y.T).tanh() @ y, x, use_reentrant=False)
    return checkpoint(torch.sin, inner, use_reentrant=False) * x


PROGRAMS = [write_to_views, write_to_arguments, hide_from_autograd, own_backward, recomputed]


@pytest.mark.parametrize("f", [*PROGRAMS, graph_break])
def test_programs(f):
    agree(f, (3, 4), (3, 4))


def test_results_share_memory_as_in_eager_mode():
    x = randn(3, 4)
    row, whole, column = compiled(lambda x: (x[0], (y := x * 2), y[:, 0]))(x)
    row.zero_(), column.fill_(7)
    assert not x[0].any() and (whole[:, 0] == 7).all()


def test_equal_results_and_equal_gradients_have_their_own_memory():
    x, y = (randn(3, seed=i).requires_grad_() for i in range(2))
    first, second, zeros = compiled(
        lambda: ((z := (x + y).sin()), z.clone(), torch.zeros_like(z))
    )()
    first.sum().backward()
    assert first.data_ptr() != second.data_ptr() and x.grad.data_ptr() != y.grad.data_ptr()
    assert not zeros.requires_grad


def test_results_and_gradients_lie_in_pytorchs_own_memory():
    x = randn(3, 4).requires_grad_()
    y = compiled(lambda x: x.T.sin())(x)
    y.sum().backward()
    assert y.untyped_storage().resizable() and x.grad.untyped_storage().resizable()
    assert y.stride() == (1, 4)


@pytest.mark.gpu
def test_training_steps_replay_cuda_graphs(monkeypatch):
    from fuser_dist.runtime.cuda.graphs import Graphs

    model, given = build("bert")
    twin, direct = compiled(model), []
    for step in range(12):
        if step == 1:
            gc.collect()  # or what earlier tests left could move the addresses at any time
        if step == 8:
            monkeypatch.setattr(Graphs, "ran_directly", lambda own, key: direct.append(key))
        model.zero_grad()
        twin(**given).loss.backward()
    assert not direct


def test_only_a_graph_that_checks_indices_and_has_no_gradient_waits(monkeypatch):
    waits, table, at = [], randn(4, 3), torch.arange(2, device=DEVICE)
    monkeypatch.setattr(current_session().backend, "finish_checks", lambda: waits.append(1))
    compiled(lambda x, at: x[at])(table.clone().requires_grad_(), at).sum().backward()
    compiled(lambda at: at[:, None] >= at)(at)
    assert not waits
    compiled(lambda x, at: x[at])(table, at)
    assert waits


def test_a_checkpoint_is_recomputed(plans):
    def products(f):
        x = randn(4, 4).requires_grad_()
        compiled(lambda x: f(lambda a: ((a @ a).tanh() @ a).tanh(), x).sum())(x).backward()
        return sum(kernel.scheduler == "matmul" for kernel in plans[-1].kernels)

    assert products(lambda f, x: checkpoint(f, x, use_reentrant=False)) > products(
        lambda f, x: f(x)
    )


def test_an_op_that_we_lack_runs_in_pytorch_with_one_warning(plans):
    def f(x, y):
        with torch.no_grad():
            scale = torch.digamma(y.abs() + 1)
        z = torch.digamma(x.exp() + scale.abs())
        return torch.fft.rfft(z * y).abs() + 1

    twin = compiled(f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            agree(f, (3, 4), (3, 4), twin=twin)
    told = [str(w.message) for w in caught if "fuser_dist" in str(w.message)]
    assert sum("digamma" in text for text in told) == sum("rfft" in text for text in told) == 1
    assert all(re.search(r"test_backend\.py:\d+", text) for text in told)
    assert plans and torch.is_grad_enabled()


def test_arguments_that_overlap_and_are_written_run_in_pytorch():
    x = torch.ones(4, device=DEVICE)
    with pytest.warns(UserWarning, match="shares memory"):
        assert compiled(lambda a, b: a.add_(1) + b)(x[:2], x[1:3]).tolist() == [4, 3]


def test_an_odd_vocabulary_is_padded_for_the_tensor_cores(plans):
    def step(f):
        shapes = (512, 8), (515, 8), (515,)
        given = [randn(*shape, dtype=torch.bfloat16).requires_grad_() for shape in shapes]
        logits = f(*given)
        logits.float().logsumexp(-1).sum().backward()
        return [
            x.float() / x.abs().max() for x in (logits, *(x.grad for x in given))
        ], logits.stride()

    got, wanted = step(compiled(lambda *given: F.linear(*given))), step(F.linear)
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-2)
    products = [k for plan in plans for k in plan.kernels if k.scheduler == "matmul"]
    assert len(products) == 3 and all(515 not in k.reads[0].layout.shape for k in products)


def test_autocast():
    model, given = build("llama")
    with torch.autocast(DEVICE, torch.bfloat16):
        twin = compiled(model)
        assert twin(**given).logits.dtype == torch.bfloat16
        assert_same(outcome(twin, given), outcome(model, given), 3e-2)


def test_dropout_follows_the_seed_and_backward_uses_the_same_mask():
    twin = compiled(lambda x: F.dropout(x, 0.25))
    x = torch.ones(4000, device=DEVICE, requires_grad=True)
    torch.manual_seed(1)
    first, second = twin(x), twin(x)
    torch.manual_seed(1)
    assert torch.equal(first, twin(x)) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.03
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


@pytest.mark.parametrize("window", [None, 3])
def test_a_mask_that_is_only_causal_and_repeated_heads_are_undone(plans, window):
    def f(q, k):
        at = torch.arange(8, device=q.device)
        mask = (at[:, None] >= at) & (at[:, None] - at < (window or 8))
        k = k[:, :, None].expand(1, 2, 2, 8, 8).reshape(1, 4, 8, 8)
        return F.scaled_dot_product_attention(q, k, k, mask)

    q, k = (randn(1, heads, 8, 8, dtype=torch.float32) for heads in (4, 2))
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(compiled(f)(q, k), f(q, k), rtol=2e-2, atol=2e-2)
    if not window:
        kernel = plans[-1].kernels[-1]
        assert kernel.call.causal and kernel.reads[1].layout.shape[1] == 2


def test_generation_with_a_cache():
    require_all()
    model, _ = build("llama")
    ids = example("CausalLM")["input_ids"][:1]
    wanted = model.eval().generate(ids, max_new_tokens=3, do_sample=False)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(ids, max_new_tokens=3, do_sample=False), wanted)


def test_a_result_that_is_not_used_has_no_part_in_backward(plans):
    def f(x, w):
        hidden = (x @ w).relu()
        return hidden.sum(), hidden, hidden.sqrt() @ w  # the root's slope is infinite at 0

    twin, grads = compiled(f), []
    for used in (1, 2):
        for own in (twin, f):
            given = [randn(4, 4, seed=i).requires_grad_() for i in range(2)]
            grads.append(torch.autograd.grad(sum(y.sum() for y in own(*given)[:used]), given))
        torch.testing.assert_close(*grads[-2:])
        assert sum(kernel.scheduler == "matmul" for kernel in plans[-1].kernels) == 2


class Restless(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + second.exp()


def test_a_users_backward_still_gets_zeros_for_its_unused_result():
    x = randn(3).requires_grad_()
    compiled(lambda x: Restless.apply(x))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def written_out(q, k, v, bias, how):
    at = torch.arange(q.shape[-2], device=q.device)
    scores = q @ k.transpose(-1, -2) / 3
    if how == "capped":
        scores = (scores / 2).tanh() * 2 + bias
    elif how == "scaled late":
        scores = (scores + bias) * 0.5
    scores = scores.masked_fill(at[:, None] < at, -torch.inf)
    weights = F.dropout(scores.softmax(-1), 0.0)
    return weights @ v, weights if how == "returned" else None


@pytest.mark.parametrize("how", ["causal", "capped", "scaled late", "returned"])
def test_attention_that_is_written_out_is_found(plans, how):
    agree(lambda *given: written_out(*given, how), *[(1, 2, 128, 8)] * 3, (2, 1, 128))
    found = [node.op for node in plans[-2].program.nodes if node.op.name == "attention"]
    assert [(op.causal, op.softcap) for op in found] == {
        "causal": [(True, 0)],
        "capped": [(False, 2)],
    }.get(how, [])


def test_the_scale_of_the_queries_moves_into_attention(plans):
    def f(q, k):
        return F.scaled_dot_product_attention((q * 0.3).transpose(1, 2), k, k, scale=1.0)

    agree(f, (1, 4, 2, 8), (1, 2, 4, 8))
    assert "multiply" not in [node.op.name for node in plans[0].program.nodes]
