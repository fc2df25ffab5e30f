"""Models, written with the public API only."""

from fuser_dist.models.checkpoints import Checkpoint
from fuser_dist.models.decoder import CheckpointError, Decoder
from fuser_dist.models.generation import decode_step, generate, new_cache
from fuser_dist.models.gpt2 import GPT2
from fuser_dist.models.llama import Llama
from fuser_dist.models.saving import export, load_state, save_state
from fuser_dist.models.training import AdamW, Metrics, State, new_state, train_step

__all__ = [
    "GPT2",
    "AdamW",
    "Checkpoint",
    "CheckpointError",
    "Decoder",
    "Llama",
    "Metrics",
    "State",
    "decode_step",
    "export",
    "generate",
    "load_state",
    "new_cache",
    "new_state",
    "save_state",
    "train_step",
]
