"""Seed derivation. Each use of randomness has its own seed, so a resumed run needs no RNG state."""

import hashlib


def derive_seed(*parts: int | str | list[int]) -> int:
    """Return a 56-bit seed from the `repr` of `parts`. Changing a part, even a label string, changes results."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
