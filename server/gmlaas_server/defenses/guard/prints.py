"""Fingerprints, by which the near copies of an item count once."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gmlaas_server.defenses.guard.parts import Array, Reading
from gmlaas_server.evidence import PRINTS
from gmlaas_shared.query import Query

Prints = NDArray[np.uint64]

DEPTHS = (3, 4, 6, 8, 12, 16, 24, 32)
DISTINCT = 0.9  # the share of different real items that must have a fingerprint of their own


@lru_cache(maxsize=64)
def secret_words(secret: bytes, count: int) -> Prints:
    """Secret, so that a client cannot give a probe another item's fingerprint."""
    words = np.frombuffer(hashlib.shake_256(secret + b"fingerprints").digest(8 * count), "<u8")
    return np.asarray(words | np.uint64(1))  # odd, so that multiplying by one loses nothing


def mixed(numbers: Array) -> Prints:
    """Doubles or words as well-spread words."""
    words = numbers.view(np.uint64)
    words = (words ^ words >> 32) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((words ^ words >> 32) * np.uint64(0xBF58476D1CE4E5B9))


def min_hashes(reading: Reading, depth: int, secret: bytes) -> Prints:
    """[items, PRINTS]: a hash of each item's first `depth` tokens, in each of some secret orders."""
    lengths, places = reading.lengths, np.arange(depth)
    owners = np.arange(len(lengths), dtype=np.uint64) << 32
    hashes = mixed(reading.tokens + 1) * secret_words(secret, PRINTS)[:, None] >> 32
    ordered = np.zeros((PRINTS, len(reading.tokens) + 1), np.uint64)  # never empty
    ordered[:, :-1] = np.sort(owners.repeat(lengths) | hashes)
    starts = lengths.cumsum() - lengths
    first = ordered.take(starts[:, None] + places, axis=1, mode="clip") - owners[:, None]
    return mixed((first * (places < lengths[:, None])).sum(2)).T


def exact_hashes(query: Query, secret: bytes) -> Prints:
    """Of each item's very features."""
    assert query.x is not None
    rows = mixed(np.einsum("ij,j->i", query.x.view(np.uint32), secret_words(secret, query.x.shape[1])))
    return rows if query.batch is None else mixed(np.bincount(query.batch, rows >> 32))


def enough_depth(real: Reading) -> int:
    """The least depth at which real items are seldom taken for copies of each other."""

    def distinct(depth: int) -> float:
        return float(np.mean([len(np.unique(each)) for each in min_hashes(real, depth, b"").T]))

    wanted = DISTINCT * distinct(DEPTHS[-1])
    return next(depth for depth in DEPTHS if distinct(depth) >= wanted)
