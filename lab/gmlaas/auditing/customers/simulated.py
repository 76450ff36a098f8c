"""A range of honest clients, made from the model's own data."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from gmlaas.auditing.report import Clients
from gmlaas.trials.drifts import Drift, changed, drifts
from gmlaas.trials.honest import HonestClient, Request
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.errors import Invalid
from gmlaas_shared.query import Ints, Query

Customers = dict[str, list[Request]]  # by name
Maker = Callable[[Ints], list[Query]]

TEST_ITEMS: dict[Clients, str] = {"subgraphs": "test items", "ids": "test items, by id"}
# The other drifts are kept for checking an audit's advice.
DRIFTS = (
    "noise, 10% of a deviation",
    "rounded to 2 decimals",
    "a column zeroed",
    "each column rescaled",
    "halved or doubled",
    "offset by 5% of the range",
    "scaled, noisy and dropped",
)
SHARE = 3  # each other client sends this many times fewer requests than that of the test items
LONGER = 8  # times as many, when a loss may be chance
NEAREST = 16  # nodes that those others send of a neighbourhood
CLASSES = 8  # the rarest so many get a client each
NEIGHBOURS = 4  # of a new row
MOST_VALUES = 30_000_000  # in all of one client's requests: a neighbourhood may be the whole graph
SEARCHED = 5000  # rows among which a new one finds its neighbours


def most_requests(requests: int) -> int:
    """That carry features, over all these clients."""
    return requests + (len(DRIFTS) + CLASSES + 3) * _fewer(requests)


def simulated(client: HonestClient, requests: int, seed: int) -> Customers:
    test = client.held_out("test", requests)
    customers = {TEST_ITEMS["subgraphs"]: list(_bounded(client.subgraphs(test)))}
    if client.data.task != "graph":
        customers[TEST_ITEMS["ids"]] = list(client.ids(test))
    return customers | made_up(client, _fewer(requests), seed)


def at_length(client: HonestClient, requests: int, seed: int, names: Collection[str]) -> Customers:
    """These made-up clients again, each with many more requests."""
    return made_up(client, LONGER * _fewer(requests), seed, names)


def made_up(client: HonestClient, count: int, seed: int, only: Collection[str] | None = None) -> Customers:
    customers: Customers = {}
    for name, rows, make in _kinds(client, count, seed):
        if only is None or name in only:
            for row, query in zip(rows, make(rows), strict=False):
                with suppress(Invalid):  # an imported model may fail on it, under any policy
                    request = client.request(query, np.array([row]))
                    customers.setdefault(name, []).append(request)
    return customers


def _kinds(client: HonestClient, count: int, seed: int) -> Iterator[tuple[str, Ints, Maker]]:
    """Each client's name, the rows that it asks about, and what makes its queries."""
    data, random = client.data, np.random.default_rng(seed)

    def clean(rows: Ints) -> list[Query]:
        return [client.about(row, NEAREST) for row in rows]

    def drifted(drift: Drift, rows: Ints) -> list[Query]:
        """None, if the drift leaves this data as it is."""
        before = clean(rows)
        after = [changed(query, drift, data.categories) for query in before]
        return (
            after if any(new.digest() != old.digest() for new, old in zip(after, before, strict=True)) else []
        )

    # Held-out rows come first, but a small segment needs the training rows too.
    everything = np.concatenate([random.permutation(rows) for rows in (data.test, data.val, data.train)])
    for name, members in [*_classes(data, everything), *_sizes(data, everything)]:
        yield name, everything[members][:count], clean
    rows, kinds = everything[:count], drifts(data, random)
    for name in DRIFTS:
        yield f"drifted: {name}", rows, partial(drifted, kinds[name])
    if data.task == "node" and data.graph.edge_count:
        yield "new rows, each joined to its nearest", rows[: len(data.test)], partial(_among_nearest, data)


def _fewer(requests: int) -> int:
    return -(-requests // SHARE)


def _bounded(requests: Iterator[Request]) -> Iterator[Request]:
    values = 0
    for request in requests:
        yield request
        if (values := values + sum(array.size for array in request.query.arrays().values())) > MOST_VALUES:
            return


def _classes(data: Dataset, rows: Ints) -> list[tuple[str, Ints]]:
    """The clients of one class, one label or one end of the values, each with its places among `rows`."""
    y = data.y.numpy()[rows]
    if data.kind == "values":
        low, high = np.nanquantile(y[:, 0], [0.1, 0.9])
        groups = {"only the lowest values": y[:, 0] <= low, "only the highest values": y[:, 0] >= high}
    elif data.kind == "labels":
        groups = {f"only label {data.class_name(n)}": y[:, n] == 1 for n in range(data.classes)}
    else:
        groups = {f"only class {data.class_name(n)}": y == n for n in range(data.classes)}
    found = [(name, np.flatnonzero(members)) for name, members in groups.items() if members.any()]
    return sorted(found, key=lambda group: len(group[1]))[:CLASSES]


def _sizes(data: Dataset, rows: Ints) -> list[tuple[str, Ints]]:
    """Likewise for the two ends by size: of a graph, or of a node's or pair's neighbourhood."""
    if data.batch is not None:
        sizes, names = data.batch.bincount(), ("only the smallest graphs", "only the largest graphs")
    else:
        sizes = data.edge_index[1].bincount(minlength=len(data.x))
        sizes = sizes if data.pairs is None else sizes[data.pairs].sum(0)
        names = ("only the least connected", "only the most connected")
    own = sizes.numpy()[rows]
    low, high = np.quantile(own, [0.05, 0.95])
    return [(names[0], np.flatnonzero(own <= low)), (names[1], np.flatnonzero(own >= high))]


def _among_nearest(data: Dataset, rows: Ints) -> list[Query]:
    """Each row as a client sends one that the graph does not have: in a star with those most like it."""
    known = data.x[data.rows_except(data.test)[:SEARCHED]]
    nearest = torch.cdist(data.x[torch.from_numpy(rows)], known).argsort(1)[:, :NEIGHBOURS]
    leaves = np.arange(1, nearest.shape[1] + 1)
    edges = np.hstack([[leaves, 0 * leaves], [0 * leaves, leaves]])
    fields = {
        name: values[torch.arange(edges.shape[1]) % len(values)].numpy()
        for name, values in data.graph.edge_fields().items()
    }
    stars = (torch.cat([data.x[row, None], known[others]]) for row, others in zip(rows, nearest, strict=True))
    return [Query(x.numpy(), edges, targets=np.zeros(1, np.int64), **fields) for x in stars]
