"""The seed of a defense's fit. Whoever knows it can rebuild the defense's random parts, so it is a secret."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

GUESSABLE = 2**32  # seeds below this can all be tried
# Where the Mersenne Twister's words are in torch.get_rng_state(), read as 64-bit integers.
FIRST_WORD, WORDS = 3, 624


def private_seed() -> int:
    return GUESSABLE + secrets.randbelow(2**63 - GUESSABLE)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """torch's random numbers follow from `seed` inside the block, and give nothing away after it."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.manual_seed(seed)
        if seed >= GUESSABLE:
            # On the CPU, manual_seed keeps only the low 32 bits, which would make any seed guessable.
            words = np.random.SeedSequence(seed).generate_state(WORDS).astype(np.int64)
            state = torch.get_rng_state()
            state.view(torch.int64)[FIRST_WORD : FIRST_WORD + WORDS] = torch.from_numpy(words)
            torch.set_rng_state(state)
        yield
