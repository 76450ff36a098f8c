"""Which real items an honest client asks about."""

from collections.abc import Iterator

import numpy as np

from gmlaas.trials.drifts import Random
from gmlaas_server.defense_parts.communities import communities
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Ints


def segments(data: Dataset, rows: Ints, random: Random) -> Iterator[tuple[str, Ints]]:
    """One customer's choices among these rows of the dataset, by position."""
    everything, labels = np.arange(len(rows)), data.y.cpu().numpy()[rows]
    classes, counts = np.unique(labels, return_counts=True)
    yield "all items", everything
    yield "one class", everything[labels == random.choice(classes)]
    yield "the rarest class", everything[labels == classes[counts.argmin()]]
    yield "ten items", random.permutation(everything)[:10]
    if data.batch is not None:
        sizes = data.batch.bincount().cpu().numpy()[rows]
        yield "one size", everything[sizes == random.choice(sizes)]
        yield "the smallest 5%", everything[sizes <= np.quantile(sizes, 0.05)]
        yield "the largest 5%", everything[sizes >= np.quantile(sizes, 0.95)]


def communities_of(data: Dataset) -> Ints:
    """That of each node, or of each pair's first."""
    found = np.asarray(communities(data))
    return found if data.pairs is None else found[data.pairs[0].cpu().numpy()]
