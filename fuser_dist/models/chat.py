"""Puts a user's message into a checkpoint's chat template."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from fuser_dist.models.decoder import CheckpointError
from fuser_dist.models.files import library


def default_template(settings: Mapping[str, Any]) -> str | None:
    """The one in tokenizer_config.json, which may list several by name."""
    given = settings.get("chat_template")
    if isinstance(given, list):
        given = {own.get("name"): own.get("template") for own in given}.get("default")
    return given if isinstance(given, str) else None


def render(template: str, settings: Mapping[str, Any], message: str) -> str:
    """The text up to the start of the answer. A template is a stranger's code, so it is sandboxed.

    It may use the special tokens of `settings`, and the helpers that transformers gives it.
    """

    def refuse(reason: str) -> NoReturn:
        raise CheckpointError(reason)

    sandbox = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **more: json.dumps(x, **{"ensure_ascii": False} | more)
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    text: str = sandbox.from_string(template).render(
        tokens,
        messages=[{"role": "user", "content": message}],
        add_generation_prompt=True,
        tools=None,
        documents=None,
        raise_exception=refuse,
        strftime_now=datetime.now().strftime,
    )
    return text
