import functools

import pytest


@functools.cache
def _why_no_hub():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url("openai-community/gpt2", "config.json"), timeout=20)
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        return repr(error)
    return None


def require_hub():
    """Gives transformers. Skips the test without it, or where the hub does not answer."""
    if reason := _why_no_hub():
        pytest.skip(f"needs the Hugging Face hub: {reason}")
    return pytest.importorskip("transformers")
