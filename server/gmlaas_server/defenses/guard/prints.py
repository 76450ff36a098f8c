"""Fingerprints, by which the near copies of an item count once."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gmlaas_server.defenses.guard.parts import Array, Reading
from gmlaas_server.evidence import PRINTS
from gmlaas_shared.query import Ints, Query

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
    hashes = mixed(reading.tokens + 1) * secret_words(secret, PRINTS)[:, None]
    return np.column_stack([mixed(_sum_of_least(own, reading.lengths, depth)) for own in hashes])


def _sum_of_least(hashes: Prints, lengths: Ints, depth: int) -> Prints:
    """For each run of `lengths` hashes, the sum of the upper halves of its `depth` least."""
    ends = lengths.cumsum()
    # Sorting is most of the cost, so the hashes that are too high to matter are left out first.
    if len(hashes) > 2 * (expected := 3 * depth + 12) * len(lengths):
        limits = (np.minimum(expected / np.maximum(lengths, 1), 1) * (2**32 - 1)).astype(np.uint64)
        low = np.flatnonzero(hashes <= (limits << 32 | 2**32 - 1).repeat(lengths))
        counts = np.diff(low.searchsorted(ends), prepend=0)
        if (counts >= np.minimum(lengths, depth)).all():
            hashes, lengths, ends = hashes[low], counts, counts.cumsum()
    owners, places = np.arange(len(lengths), dtype=np.uint64) << 32, np.arange(depth)
    ordered = np.append(np.sort(owners.repeat(lengths) | hashes >> 32), np.uint64(0))  # never empty
    first = ordered.take((ends - lengths)[:, None] + places, mode="clip") - owners[:, None]
    return np.asarray((first * (places < lengths[:, None])).sum(1))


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
