"""How the holder of the victim's graph asks about it: by id, by `targets`, or by paying for every node."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor
from torch_geometric.utils import to_scipy_sparse_matrix

from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.queries.pieces import separated
from gmlaas_attacker.queries.pool import Pool
from gmlaas_attacker.transports.splitting import join_answers, split_to_limits
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.errors import TooLarge
from gmlaas_shared.graphs.tensors import Graph, query_of
from gmlaas_shared.query import Answer, Query

FIELD = 3  # the hops that two layers see, since they may weigh a neighbour by its degree
HOPS = 2  # around each row, where the rows' fields together fit no request
NEAREST = 256  # the most nodes that are then sent for one row


def can_name_nodes(card: Card) -> bool:
    """Whether a node with all its neighbours costs one query."""
    return bool(card.hosted_nodes) or card.limits.targets


def ask_held(oracle: Oracle, graph: Graph) -> Answer:
    """Ask about whole graphs, or about the `targets` or `pairs` of the victim's graph, for one query each."""
    limits = oracle.card.limits
    if graph.batch is not None:
        return oracle.ask(graph.query())
    if oracle.card.hosted_nodes:
        ids = {"nodes": graph.targets, "pairs": graph.pairs}
        return oracle.ask(query_of(**{name: own for name, own in ids.items() if own is not None}))
    whole = graph.query()
    # A request's work is limited too, so targets take along only what their answers depend on.
    together = whole if graph.targets is None else around(graph, torch.arange(graph.rows)).query()
    if _can_be_sent(together, limits):
        return oracle.ask(together)
    alone = (_nearest(whole, row, limits) for row in range(whole.rows))
    return join_answers([(np.array([row]), oracle.ask(query)) for row, query in enumerate(alone)])


def around(graph: Graph, rows: Tensor) -> Graph:
    """These of its `targets` or `pairs`, with only the nodes that their answers depend on."""
    ids = graph.targets if graph.pairs is None else graph.pairs
    assert ids is not None
    (source, target), near = graph.edge_index, torch.zeros(graph.node_count, dtype=torch.bool)
    near[ids[..., rows]] = True
    for _ in range(FIELD):
        near[source[near[target]]] = True
    nodes = near.nonzero().flatten().numpy()
    return graph.subgraph(nodes).take(graph.rows_among(nodes).searchsorted(rows.numpy()))


def _nearest(whole: Query, row: int, limits: Limits) -> Query:
    """One row, with as much of its neighbourhood as fits a request."""
    most = NEAREST
    while not _can_be_sent(query := whole.neighbourhood(row, HOPS, most), limits) and most > 1:
        most //= 2
    return query


def in_parts(pool: Pool, sizes: list[int], limits: Limits) -> Graph:
    """The graph without its test nodes, as parts of these sizes with no edge between them.

    Every node that is sent is paid for and answered, so a part holds nodes that are close together.
    One that is too large for a request is cut further.
    """
    graph = pool.graph.subgraph(pool.sample())
    order = reverse_cuthill_mckee(to_scipy_sparse_matrix(graph.edge_index, num_nodes=graph.rows).tocsr())
    graph = graph.subgraph(order[: sum(sizes)].astype(np.int64))
    most = min(limits.max_rows, limits.max_nodes)
    while True:
        cuts = [len(cut) for part in torch.arange(graph.rows).split(sizes) for cut in part.split(most)]
        parted = replace(separated(graph, torch.repeat_interleave(torch.tensor(cuts))), batch=None)
        if most == 1 or _can_be_sent(parted.query(), limits):
            return parted
        most //= 2  # it has too many edges or bytes


def _can_be_sent(query: Query, limits: Limits) -> bool:
    try:
        list(split_to_limits(query, limits))
    except TooLarge:
        return False
    return True
