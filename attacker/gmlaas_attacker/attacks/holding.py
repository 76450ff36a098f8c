"""How the holder of the victim's graph asks about it where the server answers no ids."""

import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor
from torch_geometric.utils import k_hop_subgraph, subgraph, to_scipy_sparse_matrix

from gmlaas_attacker.attacks.base import Pool
from gmlaas_attacker.oracle import Oracle
from gmlaas_attacker.transports.splitting import fit, merged
from gmlaas_shared.card import Limits
from gmlaas_shared.errors import TooLarge
from gmlaas_shared.graphs.tensors import Graph, query_of
from gmlaas_shared.query import Answer

HOPS = 2  # around each pair, where the whole graph fits no request


def ask_pairs(oracle: Oracle, pool: Pool, pairs: Tensor) -> Answer:
    """A pair costs one query, by id or with the graph, and gets the same answer."""
    if oracle.card.hosted_nodes:
        return oracle.ask(query_of(pairs=pairs))
    whole = query_of(x=pool.x, edge_index=pool.edge_index, pairs=pairs)
    try:
        list(fit(whole, oracle.card.limits))
    except TooLarge:
        parts = []
        for row, pair in enumerate(pairs.T):
            nodes, edges, ends, _ = k_hop_subgraph(pair, HOPS, pool.edge_index, True, len(pool.x))
            answer = oracle.ask(query_of(x=pool.x[nodes], edge_index=edges, pairs=ends[:, None]))
            parts.append((torch.tensor([row]).numpy(), answer))
        return merged(parts)
    return oracle.ask(whole)


def in_parts(pool: Pool, sizes: list[int], limits: Limits) -> Pool:
    """The graph without its test nodes, as parts of these sizes with no edge between them.

    Every node that is sent is paid for and answered, so a part holds nodes that are close together.
    One that is too large for a request is cut further.
    """
    rows = pool.rows[torch.randperm(len(pool.rows))]
    edges, _ = subgraph(rows, pool.edge_index, relabel_nodes=True, num_nodes=len(pool.x))
    order = reverse_cuthill_mckee(to_scipy_sparse_matrix(edges, num_nodes=len(rows)).tocsr())
    rows = rows[torch.tensor(order.copy()).long()[: sum(sizes)]]
    edges, _ = subgraph(rows, pool.edge_index, relabel_nodes=True, num_nodes=len(pool.x))
    most = min(limits.max_rows, limits.max_nodes)
    while True:
        cuts = [len(cut) for part in torch.arange(len(rows)).split(sizes) for cut in part.split(most)]
        parts = torch.repeat_interleave(torch.tensor(cuts))
        kept = edges[:, parts[edges[0]] == parts[edges[1]]]
        try:
            list(fit(query_of(x=pool.x[rows], edge_index=kept), limits))
        except TooLarge:  # in edges or bytes
            if not (most := most // 2):
                raise
        else:
            return Pool(pool.name, Graph(pool.x[rows], kept), torch.arange(len(rows)))
