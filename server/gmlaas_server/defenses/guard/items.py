"""The real items that the detector learns from, and the segments that a customer may confine itself to."""

import numpy as np

from gmlaas_server.defenses.guard.encoding import Encoding
from gmlaas_server.defenses.guard.parts import Array
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.datasets.dataset import is_labelled
from gmlaas_shared.errors import Unsupported
from gmlaas_shared.graphs.groups import Groups
from gmlaas_shared.outputs import output_kind
from gmlaas_shared.query import Ints, Query

MIN_REAL = 100
MAX_REAL = 8192  # items to learn from
RESERVED = 100  # items of each class that come before any class's further ones
SIZE_CUTS = (0.03, 0.1, 0.3, 0.7, 0.9, 0.97)  # quantiles between the segments of graphs by size
VALUE_CUTS = (0.05, 0.3, 0.7, 0.95)  # likewise, by a regression's label
MAX_OUTPUTS = 32  # of a multi-label or regression model, by which items are segmented
EDGES_SENT = (0, 1, 2, 4, 8, 16)  # with a node, of those that it has


def real_items(victim: Predictor, random: np.random.Generator) -> tuple[Ints, Array]:
    """Shuffled, with rare classes early, and a mask of [classes, items]. None is a test item."""
    data = victim.data
    if data.task == "link":  # its test items are pairs, and its nodes have no class
        items, classes = np.arange(len(data.x)), np.ones((1, len(data.x)), bool)
    else:
        items = data.rows_except(data.test).cpu().numpy()
        classes = _classes(_labels(victim, items), victim.network.spec.kind)
    if len(items) < MIN_REAL:
        raise Unsupported(f"the detector needs {MIN_REAL} real items outside the test set, not {len(items)}")
    order = random.permutation(len(items))
    late = np.ones(len(items), bool)
    for members in classes:
        late[np.flatnonzero(members[order])[:RESERVED]] = False
    order = order[np.argsort(late, kind="stable")[:MAX_REAL]]
    return items[order], classes[:, order]


def as_query(data: Dataset, items: Ints, encoding: Encoding, random: np.random.Generator) -> Query:
    """With all the edge fields as one table, `edge_attr`.

    Nodes come alone. Where edges have fields, each node has a few of its own edges as loops.
    """
    rows = data.test.new_tensor(items)
    if data.task == "graph":
        graphs = data.graph.take(rows).query()
        return Query(graphs.x, graphs.edge_index, edge_attr=encoding.edge_table(graphs), batch=graphs.batch)
    x = data.x[rows].cpu().numpy()
    if not encoding.edge_inputs:
        return Query(x)
    whole = data.graph.query()
    incoming = Groups(whole.edges[1], whole.node_count)
    degrees = incoming.sizes[items]
    owners = np.arange(len(items)).repeat(np.minimum(random.choice(EDGES_SENT, len(items)), degrees))
    places = (degrees.cumsum() - degrees)[owners] + random.integers(degrees[owners])
    table = encoding.edge_table(whole.keep_edges(incoming.members(items)[places]))
    return Query(x, np.array([owners, owners]), edge_attr=table)


def segments_of(data: Dataset, items: Ints, classes: Array, families: Array) -> Array:
    """[segments, items]: what one customer might confine itself to."""
    segments = [members for members in classes if members.any()]
    if data.batch is not None:
        segments += _bands(data.batch.bincount().cpu().numpy()[items], SIZE_CUTS)
    # Near copies count once, which leaves a larger share of unusual items. So each segment is also thinned.
    for members in list(map(np.flatnonzero, segments)):
        firsts = members[np.unique(families[members], return_index=True)[1]]
        segments.append(np.isin(np.arange(len(items)), firsts))
    return np.array(segments)


def _labels(victim: Predictor, items: Ints) -> Array:
    """The true ones, or the victim's for an item that has none."""
    data = victim.data
    labels = data.y.cpu().numpy()[items]
    if (unlabelled := np.flatnonzero(~is_labelled(data.y).cpu().numpy()[items])).size:
        rows = items[unlabelled]
        asked = data.graph.take(rows).query() if data.task == "graph" else Query(nodes=rows)
        labels[unlabelled] = output_kind(victim.network.spec).answer(victim.logits(asked), "labels").labels
    return np.asarray(labels)


def _classes(labels: Array, kind: str) -> Array:
    """For several labels, a class is one answer to one of them. For values, it is a band of one output."""
    if kind == "values":
        return np.array([band for column in labels.T[:MAX_OUTPUTS] for band in _bands(column, VALUE_CUTS)])
    if kind == "labels":
        return np.array([column == answer for column in labels.T[:MAX_OUTPUTS] for answer in (0, 1)])
    return np.asarray(labels == np.unique(labels)[:, None])


def _bands(values: Array, cuts: tuple[float, ...]) -> list[Array]:
    """A mask for each band between these quantiles. A missing value is in none."""
    known = ~np.isnan(values)
    if not known.any():
        return []
    bands = np.quantile(values[known], cuts).searchsorted(values)
    return [known & (bands == band) for band in np.unique(bands[known])]
