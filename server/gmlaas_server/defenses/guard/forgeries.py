"""Made-up inputs, against which the detector learns what real ones have."""

from dataclasses import replace

import numpy as np

from gmlaas_server.defenses.guard.drifts import others_in_graph
from gmlaas_shared.query import Floats, Query


def noise(real: Query, random: np.random.Generator) -> Query:
    """What takes no knowledge but the feature range: noise of many scales, offsets and densities."""
    assert real.x is not None
    (rows, features), low, high = real.x.shape, real.x.min(), real.x.max()
    owners = np.arange(rows) if real.batch is None else real.batch

    def each_item() -> Floats:
        return random.random((real.rows, 1), np.float32)[owners]

    scale = max(high - low, 1e-6) * 2 ** (1 - 8 * each_item())
    normal = scale * (random.standard_normal((rows, features), np.float32) + 2 * each_item() ** 3)
    chance = random.random((rows, features), np.float32)
    spikes = 4 * scale * (chance < 0.5 * features ** -each_item() + 1 / features)
    form = each_item()
    x = np.select([form < 0.4, form < 0.85], [normal, spikes], low + (high - low) * chance)
    return replace(real, x=np.where(each_item() < 0.5, x, x.clip(low, high)).astype(np.float32))


def independent_features(real: Query, random: np.random.Generator) -> Query:
    """Rows with real columns and real numbers of non-zero features, but no relation between columns."""
    assert real.x is not None
    x, filled = real.x, real.x != 0
    # The features whose exponential clocks ring first have about the right frequencies.
    rates = -np.log1p(-filled.mean(0).clip(1e-9, 0.999))
    clocks = random.standard_exponential(x.shape, np.float32) / rates.astype(np.float32)
    counts = filled.sum(1)
    chosen = clocks <= np.sort(clocks)[np.arange(len(x)), counts - 1, None]
    values = np.take_along_axis(x, np.argsort(~filled, axis=0, kind="stable"), axis=0)  # non-zero ones first
    picks = (random.random(x.shape, np.float32) * filled.sum(0)).astype(int).clip(max=len(x) - 1)
    return Query(np.take_along_axis(values, picks, axis=0) * (chosen & (counts > 0)[:, None]))


def dealt_nodes(real: Query, random: np.random.Generator) -> Query:
    """Real graphs, whose nodes have swapped features with others of the same degree."""
    assert real.x is not None
    degrees = np.bincount(real.edges[1], minlength=len(real.x))
    x = np.empty_like(real.x)
    x[np.argsort(degrees)] = real.x[np.lexsort((random.random(len(x)), degrees))]
    return replace(real, x=x)


def rewired(real: Query, random: np.random.Generator) -> Query:
    """Real nodes, with as many edges as before between random ones of each graph."""
    assert real.batch is not None
    ends = real.edges[0, real.edges[0] < real.edges[1]]
    return real.with_edges(np.array([others_in_graph(real.batch, ends, random) for _ in range(2)]))
