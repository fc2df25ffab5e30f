"""The torch.compile side of the Llama benchmarks, with the same stacked projections as ours.

One compiled layer serves all layers. It takes the residual stream and the last branch apart, so
that their sum still fuses with the next norm. A CUDA graph of the whole step hides the host.
"""

import gc

import numpy as np
import torch
import torch.nn.functional as F

from fuser_dist import ShardedArray, models

_LAYER = (
    "input_layernorm",
    "self_attn.qkv_proj",
    "self_attn.o_proj",
    "post_attention_layernorm",
    "mlp.gate_up_proj",
    "mlp.down_proj",
)
OPTIONS = {}  # of Inductor


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=False, options=OPTIONS)


def as_tensor(value):
    if not isinstance(value, ShardedArray):
        return value
    half = value.dtype.name == "bfloat16"
    tensor = torch.from_dlpack(value.local.view(np.int16) if half else value.local).clone()
    synchronize()  # before the array's memory is given back
    return tensor.view(torch.bfloat16) if half else tensor


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def free_memory():
    """Each side's pool gives back what it does not use, for the other."""
    gc.collect()
    if torch.cuda.is_initialized():
        import cupy

        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()


def as_graph(step):
    if not torch.cuda.is_initialized():
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda keep_tensors=step: graph.replay()


def _norm(x, weight, model):
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), model.rms_norm_eps).bfloat16()


def _layer(model, x, branch, weights, cos, sin, attend):
    def rotate(heads):
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).bfloat16()

    norm1, qkv, out, norm2, gate_up, down = (weight.bfloat16() for weight in weights)
    _, key_heads, size = model.cache_axes
    x = x + branch
    heads = F.linear(_norm(x, norm1, model), qkv).unflatten(-1, (-1, size))
    q, k, v = heads.split([model.num_attention_heads, key_heads, key_heads], 2)
    heads = attend(*(own.transpose(1, 2) for own in (rotate(q), rotate(k), v)))
    x = x + F.linear(heads.transpose(1, 2).flatten(2), out)
    gate, up = F.linear(_norm(x, norm2, model), gate_up).chunk(2, -1)
    return x, F.linear(F.silu(gate) * up, down)


def _layers(model, weights):
    count = model.num_hidden_layers
    return [[weights[f"layers.{i}.{name}.weight"] for name in _LAYER] for i in range(count)]


def _rotations(model, length, device):
    angles = np.outer(range(length), model.rotary.frequencies(model.cache_axes[2]))[:, None]
    return (torch.tensor(f(angles), dtype=torch.float32, device=device) for f in (np.cos, np.sin))


def training(model, weights, tokens, labels, rate):
    adamw = models.AdamW()
    parameters = [weight.requires_grad_() for weight in weights.values()]
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]
    steps = torch.zeros((), device=tokens.device)
    cos, sin = _rotations(model, tokens.shape[1], tokens.device)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    layer = compiled(lambda x, branch, own: _layer(model, x, branch, own, cos, sin, attend))

    @compiled
    def loss_of(x, branch, norm, table):
        logits = F.linear(_norm(x + branch, norm.bfloat16(), model), table)
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    # AdamW, compiled for each shape, clips in the same pass, which torch.optim cannot.
    @compiled
    def update(weight, grad, mean, square, clip, steps):
        (first, second), grad = adamw.betas, grad * clip
        mean.lerp_(grad, 1 - first)
        square.lerp_(grad * grad, 1 - second)
        change = mean / (1 - first**steps) / ((square / (1 - second**steps)).sqrt() + adamw.eps)
        weight.sub_(rate * (change + adamw.weight_decay * weight if weight.ndim > 1 else change))

    def step():
        table = weights[model.embedding].bfloat16()
        x = F.embedding(tokens, table)
        branch = torch.zeros_like(x, requires_grad=True)
        for own in _layers(model, weights):
            x, branch = layer(x, branch, own)
        head = table if model.tie_word_embeddings else weights["lm_head.weight"].bfloat16()
        loss = loss_of(x, branch, weights["norm.weight"], head)
        grads = torch.autograd.grad(loss, parameters)
        clip = (adamw.max_norm / (torch.nn.utils.get_total_norm(grads) + 1e-6)).clamp(max=1)
        steps.add_(1)
        for parameter, grad, own in zip(parameters, grads, moments, strict=True):
            update(parameter.detach(), grad, *own, clip, steps)
        return loss.detach()

    return step


def decoding(model, weights, cache, tokens, position):
    length, table = cache[0].shape[3], weights[model.embedding]
    head = weights.get("lm_head.weight", table)
    cache = [[half.clone() for half in layer] for layer in cache]
    position = torch.tensor([position], device=tokens.device)
    all_cos, all_sin = _rotations(model, length, tokens.device)

    def decode(x, branch, own, keys, values):
        def attend(q, k, v):
            keys.index_copy_(2, position, k)
            values.index_copy_(2, position, v)
            visible = torch.arange(length, device=q.device) <= position
            grouped = q.reshape(*keys.shape[:2], -1, q.shape[3])  # so no key is read twice
            scores = (grouped @ keys.mT).float() * q.shape[3] ** -0.5
            shares = scores.masked_fill(~visible, -torch.inf).softmax(-1)
            return (shares.bfloat16() @ values).reshape(q.shape)

        return _layer(model, x, branch, own, all_cos[position], all_sin[position], attend)

    def choose(x, branch):
        logits = F.linear(_norm(x + branch, weights["norm.weight"], model), head)[:, 0]
        return logits.argmax(-1), logits

    layer, choose = compiled(decode), compiled(choose)
    nothing = torch.zeros_like(F.embedding(tokens, table))

    @torch.no_grad()
    def step():
        x, branch = F.embedding(tokens, table), nothing
        for own, halves in zip(_layers(model, weights), cache, strict=True):
            x, branch = layer(x, branch, own, *halves)
        return choose(x, branch)[1]

    return step
