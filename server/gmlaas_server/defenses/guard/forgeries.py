"""Made-up inputs, against which the detector learns what real ones have. See also `items.as_query`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gmlaas_server.defenses.guard.drifts import others_in_graph
from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_shared.card import Task
from gmlaas_shared.query import Floats, Ints, Query

Forgery = Callable[[Query, Encoding, np.random.Generator], Query]


def forgeries_for(task: Task, encoding: Encoding) -> dict[str, Forgery]:
    """By the words that complete "items with ...". Fits and keys' histories rely on the order."""
    found: dict[str, Forgery] = {"values that real nodes do not have": noise}
    if task == "graph":
        found["nodes that do not fit their neighbours"] = dealt_nodes
        found["edges unlike those of real graphs"] = rewired
    if task != "graph" or encoding.node_codes.any():
        found["features that do not occur together"] = independent_features
    if encoding.edge_inputs:
        found["edge values that do not fit their nodes"] = other_edge_fields
    return found


def noise(real: Query, encoding: Encoding, random: np.random.Generator) -> Query:
    """What takes no knowledge but the card: noise of many scales, offsets and densities, and any codes."""
    assert real.x is not None
    owners = np.arange(len(real.x)) if real.batch is None else real.batch
    x, codes = _noise(real.x, owners, random), encoding.node_codes
    if codes.any():  # the server takes only valid ones
        rounded = random.random((real.rows, 1))[owners] < 0.5
        valid = np.where(rounded, x.round().clip(0, codes - 1), np.floor(random.random(x.shape) * codes))
        x = np.where(codes > 0, valid, x).astype(np.float32)
    forged = replace(real, x=x)
    if encoding.edge_inputs and random.random() < 0.5:
        return other_edge_fields(forged, encoding, random)
    return forged


def other_edge_fields(real: Query, encoding: Encoding, random: np.random.Generator) -> Query:
    """Real nodes and edges, whose fields are noise or, in graphs, as often those of other edges."""
    assert real.edge_attr is not None
    if not real.edge_count or (real.batch is not None and random.random() < 0.5):
        return replace(real, edge_attr=random.permutation(real.edge_attr))
    owners = real.edges[1] if real.batch is None else real.batch[real.edges[1]]
    codes = encoding.edge_codes
    any_codes = np.floor(random.random(real.edge_attr.shape) * codes).astype(np.float32)
    return replace(real, edge_attr=np.where(codes > 0, any_codes, _noise(real.edge_attr, owners, random)))


def _noise(table: Floats, owners: Ints, random: np.random.Generator) -> Floats:
    """In the shape of `table`. `owners` has the item of each row."""
    (rows, features), low, high = table.shape, table.min(), table.max()

    def each_item() -> Floats:
        return random.random((owners.max() + 1, 1), np.float32)[owners]

    span: np.float32 = np.maximum(high - low, 1e-6)
    scale: Floats = span * 2 ** (1 - 8 * each_item())
    normal: Floats = scale * (random.standard_normal((rows, features), np.float32) + 2 * each_item() ** 3)
    chance = random.random((rows, features), np.float32)
    spikes = 4 * scale * (chance < 0.5 * features ** -each_item() + 1 / features)
    form = each_item()
    x: Floats = np.select([form < 0.4, form < 0.85], [normal, spikes], low + (high - low) * chance)
    noise: Floats = np.where(each_item() < 0.5, x, x.clip(low, high)).astype(np.float32)
    return noise


def independent_features(real: Query, encoding: Encoding, random: np.random.Generator) -> Query:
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
    forged = np.take_along_axis(values, picks, axis=0) * (chosen & (counts > 0)[:, None])
    if (coded := encoding.node_codes > 0).any():  # 0 is a code like any other
        forged[:, coded] = random.permuted(x[:, coded], axis=0)
    return replace(real, x=forged)


def dealt_nodes(real: Query, encoding: Encoding, random: np.random.Generator) -> Query:
    """Real graphs, whose nodes have swapped features with others of the same degree."""
    assert real.x is not None
    degrees = np.bincount(real.edges[1], minlength=len(real.x))
    x = np.empty_like(real.x)
    x[np.argsort(degrees)] = real.x[np.lexsort((random.random(len(x)), degrees))]
    return replace(real, x=x)


def rewired(real: Query, encoding: Encoding, random: np.random.Generator) -> Query:
    """Real nodes, with as many edges as before between random ones of each graph."""
    assert real.batch is not None
    once = real.keep_edges(real.edges[0] < real.edges[1])
    edges = np.array([others_in_graph(real.batch, once.edges[0], random) for _ in range(2)])
    return once.with_edges(edges, **once.edge_fields())
