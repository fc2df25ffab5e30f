"""A hash that all ranks can compare."""

import hashlib


def digest(text: str) -> int:
    """56 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())
