"""Times training steps of transformers' models under torch.compile, with Inductor and with ours.

    python scripts/bench_modules.py [--families gpt2 bert] [--layers 4] [--autocast] [--kernels]

A step is forward and backward, by the host's clock. The models have their published widths and
dropout, and random weights. Each family and backend gets a process with empty caches, so that its
first call includes all compilation. `--jobs` of them make that call at once. Then they take turns,
so steps are timed on an otherwise idle GPU.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

BACKENDS = ("inductor", "fuser_dist")
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSER_DIST_CACHE", "CUDA_CACHE_PATH")
_LLAMA = {"hidden_size": 2048, "num_key_value_heads": 8}
# The task, the batch, the tokens of a row, and what differs from transformers' default.
FAMILIES = {
    "gpt2": ("CausalLM", 16, 1024, {}),  # 124M
    "llama": (  # 3.2 1B
        "CausalLM",
        4,
        2048,
        _LLAMA | {"intermediate_size": 8192, "vocab_size": 128256, "tie_word_embeddings": True},
    ),
    "qwen3": (  # 1.7B
        "CausalLM",
        4,
        2048,
        _LLAMA
        | {"intermediate_size": 6144, "num_attention_heads": 16, "tie_word_embeddings": True},
    ),
    "bert": ("MaskedLM", 32, 512, {}),  # base
    "vit": ("ImageClassification", 128, 0, {"num_labels": 1000}),  # base, patches of 16
    "whisper": (  # small
        "SpeechSeq2Seq",
        16,
        128,
        {"d_model": 768, "encoder_attention_heads": 12, "decoder_attention_heads": 12}
        | {"encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072},
    ),
    "mistral": ("CausalLM", 2, 2048, {}),  # 7B
    "gemma2": ("CausalLM", 2, 2048, {}),  # 2B
    "t5": ("Seq2SeqLM", 16, 512, {"decoder_start_token_id": 0}),  # small
    "mixtral": ("CausalLM", 2, 2048, {}),  # 8x7B
}


def build(family, given):
    import torch
    import transformers

    task, batch, length, options = FAMILIES[family]
    depths = {"whisper": ("encoder_layers", "decoder_layers"), "t5": ("num_layers",)}
    options = options | dict.fromkeys(depths.get(family, ["num_hidden_layers"]), given.layers)
    config = transformers.AutoConfig.for_model(family, **options)
    dtype, batch = torch.float32 if given.autocast else torch.bfloat16, -(-batch // given.shrink)
    torch.manual_seed(0)
    with torch.device(given.device):
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)
        if family == "vit":
            pixels = torch.randn(batch, 3, 224, 224, dtype=dtype)
            return model.train(), {"pixel_values": pixels, "labels": torch.randint(1000, (batch,))}
        inputs = {"labels": torch.randint(config.vocab_size, (batch, length))}
        if family == "whisper":
            inputs["input_features"] = torch.randn(batch, 80, 3000, dtype=dtype)
        else:
            inputs["input_ids"] = torch.randint(config.vocab_size, (batch, length))
    return model.train(), inputs


def measure(family, backend, given):
    """Yields when the model is built, after its first call, and after its timed steps."""
    import torch

    import fuser_dist.torch  # noqa: F401  (a checkout has no entry point)

    model, inputs = build(family, given)
    compiled = torch.compile(model, backend=backend)

    def step():
        model.zero_grad()
        with torch.autocast(given.device, torch.bfloat16, given.autocast):
            loss = compiled(**inputs).loss
        loss.backward()
        return loss.detach()

    def seconds(steps):
        """Of one step, and of the host's part in it."""
        torch.get_device_module(given.device).synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            loss = step()
        queued = time.perf_counter()
        result["loss"] = loss.item()
        return (time.perf_counter() - start) / steps, (queued - start) / steps

    result = {"family": family, "backend": backend}
    yield result
    result["first_s"] = seconds(1)[0]
    release_memory(model, given)
    yield result
    seconds(6)  # CUDA graphs are captured when addresses repeat
    times = [time.sleep(0.05) or seconds(3) for _ in range(given.rounds)]
    result["step_ms"], result["host_ms"] = (1e3 * min(own) for own in zip(*times, strict=True))
    if given.kernels:
        print(f"{family} under {backend}", file=sys.stderr)
        print_kernels(lambda: seconds(1))
    release_memory(model, given)
    yield result


def release_memory(model, given):
    import torch

    model.zero_grad()
    gc.collect()
    if given.device == "cuda":
        torch.cuda.empty_cache()


def print_kernels(run, runs=5):
    """Each kernel's least time over some steps, summed by its name."""
    import torch

    steps = []
    for _ in range(runs):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
        on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        steps.append(sorted(on_gpu, key=lambda event: event.time_range.start))
    times = defaultdict(list)
    for same in zip(*(step for step in steps if len(step) == len(steps[-1])), strict=True):
        times[same[0].name].append(min(event.device_time for event in same) / 1e3)
    for name, own in sorted(times.items(), key=lambda pair: -sum(pair[1])):
        longest = " ".join(f"{ms:.3f}" for ms in sorted(own)[:-4:-1])
        print(f"{sum(own):8.3f} ms {len(own):4} x {name[:70]}, longest {longest}", file=sys.stderr)
    print(f"{sum(map(sum, times.values())):8.3f} ms in all", file=sys.stderr)


class Worker:
    """`measure` in a new process."""

    def __init__(self, family, backend, folder):
        self.name = f"{family} under {backend}"
        command = [sys.executable, *sys.argv, "--families", family, "--here", backend, "--wait"]
        env = os.environ | {name: os.path.join(folder, family, backend, name) for name in CACHES}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)

    def result(self):
        for line in self.process.stdout:
            if line.startswith('{"family"'):
                return json.loads(line)
        sys.exit(f"{self.name} ended with the status {self.process.wait()}")

    def advance(self):
        print(file=self.process.stdin, flush=True)
        return self.result()


def compare(families, jobs, folder):
    workers = {(f, backend): Worker(f, backend, folder) for backend in BACKENDS for f in families}
    for worker in workers.values():
        worker.result()
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(Worker.advance, workers.values()))
    print("Inductor, then ours:  step ms   speed          host ms     first call s           loss")
    speeds = []
    for family in families:
        theirs, ours = (workers[family, backend].advance() for backend in BACKENDS)
        speeds.append(theirs["step_ms"] / ours["step_ms"])
        step, *others = (
            f"{theirs[key]:8.2f} {ours[key]:7.2f}"
            for key in ("step_ms", "host_ms", "first_s", "loss")
        )
        print(f"{family:12} {step} {speeds[-1]:7.2f}", *others, flush=True)
    print(f"geometric mean {statistics.geometric_mean(speeds):.2f}, least {min(speeds):.2f}")
    for worker in workers.values():
        worker.process.stdin.close()
    for worker in workers.values():
        worker.process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES)[:6])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--shrink", type=int, default=1, help="divides each family's batch")
    parser.add_argument("--jobs", type=int, default=6, help="first calls that run at once")
    parser.add_argument("--autocast", action="store_true", help="float32 weights, not bfloat16")
    parser.add_argument("--rounds", type=int, default=5, help="of three steps; the best counts")
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--here", nargs="+", metavar="BACKEND", help="in this process, with caches")
    parser.add_argument("--wait", action="store_true", help="for a line of input after each stage")
    given = parser.parse_args()
    if not given.here:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compare(given.families, given.jobs, folder)
        return
    for family in given.families:
        for backend in given.here:
            for result in measure(family, backend, given):
                if given.wait or "step_ms" in result:
                    print(json.dumps(result), flush=True)
                if given.wait and not sys.stdin.readline():
                    return


if __name__ == "__main__":
    main()
