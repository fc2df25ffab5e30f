import pytest


def require_hub():
    """Gives transformers. Skips the test without it, or where HF_HUB_OFFLINE is set."""
    if pytest.importorskip("huggingface_hub.constants").HF_HUB_OFFLINE:
        pytest.skip("needs the Hugging Face hub")
    return pytest.importorskip("transformers")
