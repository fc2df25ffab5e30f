"""`parallelize` against the same module in eager mode, on real ranks."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import fuser_dist as fuser
from fuser_dist import Stored, Strided
from fuser_dist.frontend.compiled import Compiled
from fuser_dist.models.decoder import CheckpointError
from fuser_dist.torch import groups, parallelize
from tests.pytorch.families import (
    DEVICE,
    FAMILIES,
    assert_same,
    build,
    on_host,
    outcome,
    require_all,
    transformers,
)
from tests.support import assert_close, kinds, mesh_of

pytestmark = pytest.mark.mpi
SIZE = fuser.world().size
ROWS = ("o_proj", "down_proj", "output.dense", "out_proj", "fc2", ".o.", ".wo.")
LLAMA = {"*[qkv]_proj*": ("x", None), "*gate_proj*": ("x", None), "*up_proj*": ("x", None)}
LLAMA |= {"*o_proj*": (None, "x"), "*down_proj*": (None, "x")}


def on(*sizes):
    return pytest.mark.skipif(SIZE not in sizes, reason=f"runs on {sizes} ranks")


def tensor_parallel(model, stored=None):
    """Every matrix is cut over "x", by columns or by rows, and stored on its other axis."""
    specs = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            cuts = (stored, "x") if any(part in name for part in ROWS) else ("x", stored)
            specs[name] = (*cuts, *[None] * (parameter.ndim - 2))
    return specs


@on(3, 4)
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    """On 3 ranks no cut is even. On 2x2 the batch is cut, and the weights are stored."""
    if family != {3: "mixtral", 4: "gpt2"}[SIZE]:
        require_all()
    model, given = build(family)
    if SIZE == 3:
        parallel = parallelize(model, mesh_of(3), tensor_parallel(model))
    else:
        inputs = {name: ("y", *[None] * (x.ndim - 1)) for name, x in given.items()}
        specs = tensor_parallel(model, Stored("y"))
        parallel = parallelize(model, mesh_of(2, 2), specs, inputs=inputs)
    assert_same(outcome(parallel, given), outcome(model, given))


@on(2)
def test_tensor_parallel_llama_has_two_all_reduces_a_layer_each_way(monkeypatch):
    model, given = build("llama", num_hidden_layers=2)
    parallel, ran, run = parallelize(model, mesh_of(2), LLAMA), [], Compiled.run
    assert kinds(parallel.plan(**given)) == ["allreduce"] * 4
    monkeypatch.setattr(Compiled, "run", lambda own, *a: ran.append(own.plan) or run(own, *a))
    result = parallel(**given)
    assert [kind for plan in ran for kind in kinds(plan)] == ["allreduce"] * 4
    result.loss.backward()
    assert [kind for plan in ran for kind in kinds(plan)] == ["allreduce"] * 8
    assert type(result.loss) is type(result.logits) is torch.Tensor
    assert result.past_key_values.layers[0].keys.placements == (Shard(1),)


@on(2)
def test_generation_changes_the_cache_that_it_was_given():
    model, given = build("llama")
    parallel, ids = parallelize(model.eval(), mesh_of(2), LLAMA), given["input_ids"][:1]
    got, wanted = (m.generate(ids, max_new_tokens=3, do_sample=False) for m in (parallel, model))
    assert torch.equal(got, wanted)
    cache = transformers.DynamicCache(config=model.config)
    parallel(ids, past_key_values=cache)
    assert cache.get_seq_length() == ids.shape[1]


@on(2)
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}])
def test_generation_calls_the_encoder_alone_and_reads_cut_logits(options):
    """Only rank 0 has the seed of the eager run."""
    model, given = build("t5")
    parallel, texts = parallelize(model.eval(), mesh_of(2), tensor_parallel(model)), []
    for own, seed in ((parallel, fuser.world().rank), (model, 0)):
        torch.manual_seed(seed)
        texts.append(own.generate(given["input_ids"], max_new_tokens=2, **options))
    assert type(texts[0]) is torch.Tensor and torch.equal(*texts)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused, self.norm, self.out = nn.Linear(6, 24), nn.BatchNorm1d(8), nn.Linear(8, 6)
        self.tied, self.drop, self.gain = nn.Linear(8, 6), nn.Dropout(0.0), 1.0
        self.tied.weight = self.out.weight
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        a, b, c = self.fused(x).chunk(3, -1)
        h = self.drop(self.norm(a * b.tanh() + c))
        self.total = self.total + h.detach().square().mean()
        return (self.out(h) + self.tied(h).sin()) * self.gain


def net(seed=0):
    torch.manual_seed(seed)
    return Net().to(DEVICE, torch.float64)


def batch(seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(7, 6, generator=random, dtype=torch.float64).to(DEVICE)


def net_on_all_ranks(model, **options):
    mesh = fuser.DeviceMesh([[0, 1], [2, 3]] if SIZE == 4 else [range(SIZE)], names=("dp", "tp"))
    specs = {
        "fused.weight": (Strided("tp", 3, 2), Stored("dp")),
        "tied.weight": (None, ("tp", Stored("dp"))),
    }
    return parallelize(model, mesh, specs, **options)


@on(1, 4)
@pytest.mark.parametrize("foreach", [False, True])
def test_training_with_pytorchs_optimizer_and_clipping(foreach):
    """Each rank starts from other weights, and rank 0's count."""
    theirs = net()
    ours = net_on_all_ranks(net(fuser.world().rank), inputs={"x": ("dp", None)})
    assert [n for n, _ in ours.named_parameters()] == [n for n, _ in theirs.named_parameters()]
    assert all(isinstance(p, DTensor) for p in ours.parameters())
    assert ours.tied.weight is ours.out.weight and ours.specs["norm.bias"] == (None,)
    norms = []
    for model in (ours, theirs):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3, foreach=foreach)
        for step in range(3):
            model.gain = 1.0 + (step == 2)
            optimizer.zero_grad()
            model(batch(step)).square().sum().backward()
            norms.append(
                on_host(nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach))
            )
            optimizer.step()
    # PyTorch 2.9 clips DTensors with only float32's precision.
    tolerance = 1e-7 if torch.__version__ < (2, 10) else 1e-9
    assert_close(norms[:3], norms[3:], tolerance)
    again = net(1)
    again.load_state_dict(ours.full_state_dict())
    torch.testing.assert_close(again.state_dict(), theirs.state_dict())
    assert_close(
        on_host(copy.deepcopy(ours).eval()(batch())), on_host(theirs.eval()(batch())), tolerance
    )


@on(2)
def test_chosen_specs_fit_the_memory_and_can_be_pasted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 256), nn.GELU(), nn.Linear(256, 256), nn.Linear(256, 6))
    model, mesh, limit = model.to(DEVICE, torch.float64), mesh_of(2), 2 * 256 * 256 * 8
    chosen = parallelize(model, mesh, "auto", ((batch(),), {}), memory_bytes=limit)
    assert any(chosen.specs["2.weight"]) and chosen.plan(batch()).peak_bytes < limit
    pasted = parallelize(model, mesh, eval(repr(chosen.specs)), inputs=chosen.input_specs)
    for parallel in (chosen, pasted):
        assert_close(on_host(parallel(batch())), on_host(model(batch())))


@on(2)
def test_a_dtensor_argument_lies_as_it_is_and_gets_a_gradient():
    model = net().eval()
    parallel, x = net_on_all_ranks(model), batch().requires_grad_()
    mesh = parallel.out.weight.device_mesh
    cut = distribute_tensor(x.detach(), mesh, [Shard(0), Shard(1)]).requires_grad_()
    for f, given in ((parallel, cut), (model, x)):
        f(given).square().sum().backward()
    assert cut.grad.placements == cut.placements
    assert_close(on_host(cut.grad), on_host(x.grad))


@on(2)
def test_submodules_can_be_called_and_trained():
    model = net()
    parallel = copy.deepcopy(net_on_all_ranks(model))
    for own in (parallel, model):
        own.tied(own.norm(own.fused(batch())[:, :8])).square().sum().backward()
    for name in ("fused.weight", "out.weight"):
        assert_close(*(on_host(own.get_parameter(name).grad) for own in (parallel, model)))
    assert_close(on_host(parallel.norm.running_mean), on_host(model.norm.running_mean))


@on(2, 4)
def test_pytorchs_own_ops_are_right_on_a_result_that_was_cut_in_strides():
    torch.manual_seed(0)
    model = nn.Linear(6, 24).to(DEVICE, torch.float64)
    # On 2x2, cutting by "x" before "y" is a stride to DTensor too.
    mesh, cut = (mesh_of(2), Strided("x", 3, 2)) if SIZE == 2 else (mesh_of(2, 2), ("x", "y"))
    parallel = parallelize(model, mesh, {"weight": (cut, None)})
    got, wanted = parallel(batch()), model(batch())
    for use in (lambda y: y[:, :8], lambda y: y.cumsum(1), lambda y: y.argmax(1)):
        assert_close(on_host(use(got.detach())), on_host(use(wanted)))
    for y in (got, wanted):
        y[:, :8].square().sum().backward()
    assert_close(on_host(parallel.weight.grad), on_host(model.weight.grad))
    torch.testing.assert_close(parallel.full_state_dict(), model.state_dict(), check_device=False)


@on(1)
def test_a_misspelt_input_of_a_forward_that_takes_any_name_is_told():
    model, given = build("llama")
    with pytest.warns(UserWarning, match="inputs has 'input_id', but forward got only input_ids"):
        parallelize(model, mesh_of(1), {}, inputs={"input_id": ("x", None)}).plan(**given)


@on(2)
def test_dropout_is_the_same_on_ranks_with_different_seeds():
    parallel = net_on_all_ranks(net())
    parallel.drop.p = 0.5
    torch.manual_seed(fuser.world().rank)
    first, second = (on_host(parallel(batch())) for _ in range(2))
    assert (first != second).any()
    assert all((own == first).all() for own in fuser.world().allgather(first))


@on(2)
def test_a_module_on_the_meta_device_is_filled_from_a_checkpoint(tmp_path):
    model, given = build("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    tmp_path = fuser.world().allgather(tmp_path)[0]  # only rank 0 may have written it
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        empty = transformers.AutoModelForCausalLM.from_config(config)
    parallel = parallelize(empty, mesh_of(SIZE), LLAMA)
    assert_same(outcome(parallel, given), outcome(model, given))
    with torch.device("meta"):
        config.num_hidden_layers = 2
        deeper = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(CheckpointError, match=r"lacks the tensor model\.layers\.1"):
        parallelize(deeper, mesh_of(SIZE), LLAMA, checkpoint=tmp_path)


@on(3)
def test_whole_tensors_load_into_a_module_from_the_meta_device():
    with torch.device("meta"):
        empty = nn.Linear(6, 5, dtype=torch.float64)
    parallel = parallelize(empty, mesh_of(SIZE), {"weight": ("x", None)})
    with pytest.raises(fuser.TraceError, match="weight is on the meta device"):
        parallel(batch())
    torch.manual_seed(0)
    model = nn.Linear(6, 5, dtype=torch.float64)
    parallel.load_state_dict(model.state_dict(), assign=True)
    assert_close(on_host(parallel(batch())), on_host(model(batch().cpu())))


@on(1)
def test_pytorchs_own_layers_leave_their_fused_kernels():
    torch.manual_seed(0)
    deep = nn.LSTM(6, 4, 2, bidirectional=True, proj_size=3)
    encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    for layer in (nn.LSTM(6, 4), deep, nn.GRU(6, 4, 2), nn.RNN(6, 4), encoder):
        layer, x = layer.to(DEVICE).eval(), batch().float()[None]
        with torch.inference_mode():
            got, wanted = parallelize(layer, mesh_of(1), {})(x), layer(x)
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


@on(3)
def test_a_mesh_may_leave_ranks_out():
    torch.manual_seed(0)
    model = nn.Linear(6, 5).to(DEVICE, torch.float64)
    parallel = parallelize(model, fuser.DeviceMesh([2, 0]), {"weight": (None, "x")})
    results = [own(batch()) for own in (parallel, model)]
    for result in results:
        result.square().sum().backward()
    assert_close(*map(on_host, results))
    assert torch.equal(parallel.full_state_dict()["weight"], model.weight.cpu())
    assert parallel.weight.grad.device == parallel.weight.device
    if fuser.world().rank == 0:
        assert_close(on_host(parallel.weight.grad.to_local()), on_host(model.weight.grad[:, 3:]))


class Branching(nn.Linear):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class LayerDrop(nn.Linear):
    def forward(self, x):
        return x if torch.rand([]) < 0.0 or torch.arange(3).sum() != 3 else 2 * x


@on(1)
def test_a_branch_that_no_data_decides_is_captured():
    assert torch.equal(parallelize(LayerDrop(6, 6), mesh_of(1), {})(batch()), 2 * batch())


class Special(nn.Linear):
    def forward(self, x):
        return torch.digamma(x)


class Hoarding(nn.Linear):
    def forward(self, x):
        vars(self).setdefault("seen", []).append(x * 2)
        return x


@on(1, 2)
def test_what_cannot_be_captured_is_an_error_with_its_line():
    for kind, cause in ((Branching, "depends on a tensor's data"), (Special, "aten.digamma")):
        with pytest.raises(fuser.TraceError, match=cause) as caught:
            parallelize(kind(6, 6), mesh_of(SIZE), {})(batch())
        assert caught.value.line == f"{__file__}:{kind.forward.__code__.co_firstlineno + 1}"
    with pytest.raises(fuser.TraceError, match="keep tensors in seen"):
        parallelize(Hoarding(6, 6), mesh_of(SIZE), {})(batch())


@on(1, 2)
@pytest.mark.parametrize(
    ("specs", "options", "message"),
    [
        ({"*.wieght": ("x", None)}, {}, "matches no parameter"),
        ({"out.*": ("x", None)}, {}, "out.bias"),
        ({}, {"inputs": {"y": ("x", None)}}, "forward takes x"),
        ("auto", {}, "example"),
    ],
)
def test_bad_arguments(specs, options, message):
    with pytest.raises(fuser.FuserError, match=message):
        parallelize(net(), mesh_of(SIZE), specs, **options)


@on(2)
def test_ranks_with_different_modules_are_told():
    with pytest.raises(fuser.RankError, match="disagree on weight"):
        parallelize(nn.Linear(2, 2 + fuser.world().rank), mesh_of(2), {})


@on(2)
@pytest.mark.skipif(DEVICE != "cpu", reason="needs a group without NCCL")
def test_a_group_of_gloo_alone_is_refused_for_a_gpu():
    groups.torch_mesh(mesh_of(SIZE))
    with pytest.raises(fuser.BackendError, match="uses gloo"):
        groups.check_group(torch.device("cuda"))
