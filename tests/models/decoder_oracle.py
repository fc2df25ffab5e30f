"""GPT-2 and Llama in PyTorch and float64, straight from a checkpoint's tensors."""

import math

import numpy as np
import torch
import torch.nn.functional as F


def _attention(q, k, v, size, scale):
    q, k, v = (x.unflatten(-1, (-1, size)).transpose(1, 2) for x in (q, k, v))
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return heads.transpose(1, 2).flatten(2)


def _gpt2(config, p, tokens):
    def norm(x, name):
        eps = config["layer_norm_epsilon"]
        return F.layer_norm(x, x.shape[-1:], p[name + ".weight"], p[name + ".bias"], eps)

    def linear(x, name):
        return x @ p[name + ".weight"] + p[name + ".bias"]

    size = config["n_embd"] // config["n_head"]
    x = p["transformer.wte.weight"][tokens] + p["transformer.wpe.weight"][: tokens.shape[1]]
    for i in range(config["n_layer"]):
        at = f"transformer.h.{i}."
        scale = size**-0.5 / (i + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1)
        q, k, v = linear(norm(x, at + "ln_1"), at + "attn.c_attn").chunk(3, -1)
        x = x + linear(_attention(q, k, v, size, scale), at + "attn.c_proj")
        up = linear(norm(x, at + "ln_2"), at + "mlp.c_fc")
        relu = config.get("activation_function") == "relu"
        x = x + linear(F.relu(up) if relu else F.gelu(up, approximate="tanh"), at + "mlp.c_proj")
    return norm(x, "transformer.ln_f") @ p.get("lm_head.weight", p["transformer.wte.weight"]).T


def _frequency(config, share):
    plain, scaling = config["rope_theta"] ** -share, config.get("rope_scaling") or {"factor": 1}
    slow = plain / scaling["factor"]
    if scaling.get("rope_type") != "llama3":
        return slow
    turns = scaling["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return slow + (plain - slow) * min(max((turns - low) / (high - low), 0), 1)


def _llama(config, p, tokens):
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    frequencies = [_frequency(config, i / size) for i in range(0, size, 2)]
    turn = torch.tensor(np.exp(1j * np.outer(range(tokens.shape[1]), frequencies)))[:, None]

    def rotate(x):
        turned = torch.complex(*x.unflatten(-1, (-1, size)).chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag], -1).flatten(2)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], p[name + ".weight"], config["rms_norm_eps"])

    def linear(x, name):
        return F.linear(x, p[name + ".weight"], p.get(name + ".bias"))

    x = p["model.embed_tokens.weight"][tokens]
    for i in range(config["num_hidden_layers"]):
        at = f"model.layers.{i}."
        normed = norm(x, at + "input_layernorm")
        q, k, v = (linear(normed, f"{at}self_attn.{name}_proj") for name in "qkv")
        x = x + linear(_attention(rotate(q), rotate(k), v, size, None), at + "self_attn.o_proj")
        normed = norm(x, at + "post_attention_layernorm")
        gated = F.silu(linear(normed, at + "mlp.gate_proj")) * linear(normed, at + "mlp.up_proj")
        x = x + linear(gated, at + "mlp.down_proj")
    return norm(x, "model.norm") @ p.get("lm_head.weight", p["model.embed_tokens.weight"]).T


class Oracle:
    def __init__(self, config, tensors):
        self.config = config
        self.parameters = {
            name: torch.tensor(tensor.astype(np.float64), requires_grad=True)
            for name, tensor in tensors.items()
        }

    def _forward(self, tokens):
        family = {"gpt2": _gpt2, "llama": _llama}[self.config["model_type"]]
        return family(self.config, self.parameters, torch.tensor(tokens))

    def logits(self, tokens):
        return self._forward(tokens).detach().numpy()

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits([tokens])[0, -1].argmax()))
        return tokens[len(prompt) :]

    def train(self, batches, rate, weight_decay=0.01):
        """The loss of each step, with clipping and AdamW."""
        parameters = list(self.parameters.values())
        groups = [
            {"params": [p for p in parameters if p.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((1, 0), (2, weight_decay))
        ]
        optimizer, losses = torch.optim.AdamW(groups, rate), []
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(self._forward(inputs).mT, torch.tensor(labels))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            losses.append(loss.item())
        return losses
