"""Runs every example, and the Python blocks of each page of the manual, on real ranks."""

import re
import runpy
import sys
import textwrap
from functools import partial

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.testing import run_ranks
from tests.models.decoder_oracle import Oracle
from tests.models.hub import require_hub
from tests.models.small_checkpoints import small_checkpoint, write_tokenizer
from tests.support import ROOT, mesh_of, mpiexec

FINETUNE = ROOT / "examples" / "finetune.py"
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {FINETUNE})
COLLECTIVES = {
    "all_to_all_attention": ["alltoall", "alltoall"],
    "expert_layer": ["alltoall", "alltoall"],
    "overlap_by_hand": [("allgather", 2), ("reduce_scatter", 2)],
    "tensor_parallel_mlp": ["allreduce"],
}
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in page.read_text()
]


def succeeds(ranks, *arguments, env=None):
    done = mpiexec(ranks, *arguments, env=env, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example(example):
    """Each compares its result with NumPy's, and ends by printing its collectives."""
    last = succeeds(4, example).stdout.splitlines()[-1]
    assert last == f"collectives: {COLLECTIVES[example.stem]}"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page(page, tmp_path):
    """A page's blocks run in order in one namespace, each at its line of the page."""
    text, program = page.read_text(), f"import os; os.chdir({str(tmp_path)!r})"
    blocks = list(_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    if "Checkpoint(" in text:
        require_hub()
    if (name := "HuggingFaceTB/SmolLM2-135M-Instruct") in text and "from_pretrained" in text:
        (tmp_path / name).mkdir(parents=True)
        small_checkpoint(tmp_path / name, "llama")  # a folder of that name stands in for the hub
    for block in blocks:
        program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n"))
        program += textwrap.dedent(block[2])
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(program)
    succeeds(4, script)


def test_finetune_follows_pytorch_and_resumes_on_another_mesh(tmp_path):
    pytest.importorskip("tqdm")
    oracle = Oracle(*small_checkpoint(tmp_path / "model", "llama"))
    tokenizer, text = write_tokenizer(tmp_path / "model"), "Größe zählt.\nSize counts.\n" * 9
    (tmp_path / "text.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    tokens, batches = np.array(tokenizer.encode(text).ids), []
    for step in range(20):
        starts = np.random.default_rng([0, step]).integers(len(tokens) - 16, size=4)
        windows = np.array([tokens[start : start + 17] for start in starts])
        batches.append((windows[:, :-1], windows[:, 1:]))

    def losses(ranks, *options):
        places = "--model", tmp_path / "model", "--text", tmp_path / "text.txt"
        common = "--output", tmp_path / "tuned", "--length", 16, "--rate", 3e-3
        done = succeeds(
            ranks, FINETUNE, *places, *common, *options, env={"FUSER_DIST_BACKEND": "cpu"}
        )
        assert "100%" in done.stderr
        return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", done.stdout)]

    got = losses(4, "--steps", 10, "--data-parallel", 2, "--stored") + losses(3, "--steps", 20)
    np.testing.assert_allclose(got, oracle.train(batches, 3e-3), rtol=0, atol=1e-3)


def test_finetune_follows_its_schedule_in_a_pipeline_and_exports(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tqdm")
    oracle = Oracle(*small_checkpoint(tmp_path, "llama"))
    tokens = np.array(write_tokenizer(tmp_path).encode(text := "Size counts.\n" * 9).ids)
    (tmp_path / "text.txt").write_text(text)
    options = (
        f"--model {tmp_path} --text {tmp_path}/text.txt --output {tmp_path}/tuned --length 8 "
        f"--export {tmp_path}/export --steps 4 --rate 0.01 --warmup 2 --schedule cosine "
        "--stages 2 --microbatches 2 --recompute --packed"
    )
    example, rates, step = runpy.run_path(FINETUNE), [], models.train_step
    monkeypatch.setattr(sys, "argv", ["finetune", *options.split()])

    def noted(*args, **kwargs):
        rates.extend([args[4]] * (fuser.world().rank == 0))
        return step(*args, **kwargs)

    monkeypatch.setattr(models, "train_step", noted)
    run_ranks(2, partial(example["main"], parsed := example["parse_options"]()))
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.005])
    out, progress = capsys.readouterr()
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", out)]
    wanted = oracle.train([example["batch_at"](i, tokens, parsed) for i in range(2)], 0.005)
    np.testing.assert_allclose(losses[:2], wanted, atol=1e-3)
    assert "gradient norm" in progress and "tokens/s" in progress
    exported, tuned = (
        models.Checkpoint(tmp_path / name).weights(mesh_of(1)) for name in ("export", "tuned")
    )
    assert all((own.gather() == tuned[name].gather()).all() for name, own in exported.items())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b"short", (), "has 5 tokens, too few for --length 128"),
        (b"\xff\xfeh\0i\0", (), "is not UTF-8"),
        (b"a" * 200, ("--data-parallel", 2), "2 does not divide the 1 ranks"),
        (b"a" * 200, ("--microbatches", 3), "3 microbatches do not divide the batch of 4"),
    ],
    ids=["short", "encoding", "mesh", "microbatches"],
)
def test_finetune_names_bad_input(tmp_path, monkeypatch, text, options, message):
    pytest.importorskip("tqdm")
    small_checkpoint(tmp_path, "llama")
    write_tokenizer(tmp_path)
    (tmp_path / "text.txt").write_bytes(text)
    places = "--model", tmp_path, "--text", tmp_path / "text.txt", "--output", tmp_path / "tuned"
    monkeypatch.setattr(sys, "argv", list(map(str, [FINETUNE, *places, *options])))
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(FINETUNE, run_name="__main__")
