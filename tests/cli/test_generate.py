import pytest

from fuser_dist.cli import main
from fuser_dist.cli.generate import as_text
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


def test_several_messages_are_answered_through_the_chat_template(tmp_path, capsys):
    oracle, tokenizer = Oracle(*small_checkpoint(tmp_path, "llama")), write_tokenizer(tmp_path)
    messages = ["{{ 7 * 7 }}", "é"]
    arguments = ["generate", "--model", str(tmp_path), "--chat", "--tokens", "9"]
    arguments += [word for message in messages for word in ("--prompt", message)]
    assert main(arguments) == 1
    assert "has no chat template" in capsys.readouterr().err

    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": {"content": "<s>"}}')
    template = "{{ bos_token }}{% for m in messages %}\n{{ m.role }}: {{ m.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template, "utf-8-sig")
    prompts = [tokenizer.encode(f"<s>user: {message}").ids for message in messages]
    answers = [tokenizer.decode(oracle.greedy(prompt, 9)) for prompt in prompts]
    assert main(arguments) == 0
    assert capsys.readouterr().out == "\n\n".join(answers) + "\n"


def test_text_comes_as_soon_as_its_letters_are_whole(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    first, second = (tokenizer.encode(text).ids for text in ("aé", "xyzw"))
    pieces = as_text(tokenizer, [[], []], zip([*first, None], second, strict=True))
    assert list(pieces) == ["a", "", "é", "\n\n", "xyzw", "\n"]
