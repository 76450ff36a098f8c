"""How the holder of the victim's graph asks about it where the server answers no ids."""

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
from gmlaas_shared.card import Limits
from gmlaas_shared.errors import TooLarge
from gmlaas_shared.graphs.tensors import Graph, query_of
from gmlaas_shared.query import Answer, Query

HOPS = 2  # around each pair, where the whole graph fits no request


def ask_pairs(oracle: Oracle, graph: Graph, pairs: Tensor) -> Answer:
    """A pair costs one query, by id or with the graph, and gets the same answer."""
    if oracle.card.hosted_nodes:
        return oracle.ask(query_of(pairs=pairs))
    whole = replace(graph, pairs=pairs).query()
    if _can_be_sent(whole, oracle.card.limits):
        return oracle.ask(whole)
    parts = []
    for row in range(whole.rows):
        nodes = np.sort(whole.nodes_around(row, HOPS))
        ends = np.searchsorted(nodes, pairs[:, [row]].numpy())
        parts.append((np.array([row]), oracle.ask(replace(whole.subgraph(nodes), pairs=ends))))
    return join_answers(parts)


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
