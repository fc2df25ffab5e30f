import pytest

from fuser_dist.cli import main
from tests.models.decoder_oracle import Oracle
from tests.models.small_checkpoints import small_checkpoint, write_tokenizer
from tests.support import mpiexec


def test_one_rank_prints_the_prompt_and_its_continuation(tmp_path):
    oracle = Oracle(*small_checkpoint(tmp_path, "llama", parts=2))
    tokenizer, prompt = write_tokenizer(tmp_path), "Grüße, {世界} %s"
    ids = tokenizer.encode(prompt).ids
    wanted = tokenizer.decode(ids + oracle.greedy(ids, 20))
    done = mpiexec(2, "-m", "fuser_dist", "generate", "--model", tmp_path, "--prompt", prompt)
    assert done.returncode == 0, done.stderr
    assert done.stdout == (wanted + "\n").replace("\r\n", "\n").replace("\r", "\n")


@pytest.mark.parametrize(
    ("prompt", "tokenizer", "message"),
    [
        ("a" * 60, None, "64 positions, but 79 are needed"),
        ("", None, "the prompt has no tokens"),
        ("a", "{", "cannot read"),
    ],
)
def test_bad_input_prints_only_its_error(tmp_path, capsys, prompt, tokenizer, message):
    small_checkpoint(tmp_path, "gpt2")
    write_tokenizer(tmp_path)
    if tokenizer:
        (tmp_path / "tokenizer.json").write_text(tokenizer)
    assert main(["generate", "--model", str(tmp_path), "--prompt", prompt]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
