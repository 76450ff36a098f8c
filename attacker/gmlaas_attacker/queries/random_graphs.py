"""Random graphs from the card alone, spread widely because the real ones could be anything."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import remove_self_loops, to_undirected

from gmlaas_attacker.queries.columns import mirrored, random_edge_fields, with_random_codes
from gmlaas_shared.card import Card
from gmlaas_shared.graphs.tensors import Graph

FEWEST_NODES, MOST_NODES = 6, 80
EDGES_PER_NODE = 10  # at most, counting both directions
RING = 6
UNEVEN = 2.0  # the deviation of the logarithms of a graph's label frequencies
EARLY = 1.5  # labels tend to be numbered as they are met, so column `k` is `k ** EARLY` times rarer


def random_graphs(count: int, card: Card, most: int = MOST_NODES) -> Graph:
    """Branching chains. Half close a few rings, as molecules do; the others have many triangles."""
    limits = card.limits
    edge_bytes = 16 + 4 * card.edge_features + 4 * card.edge_weights + 8 * bool(card.edge_types)
    room = limits.max_body_bytes // (2 * (4 * card.features + edge_bytes * EDGES_PER_NODE))
    if card.task == "node" and not limits.targets:  # every node is a row
        room = min(room, limits.max_rows)
    most = max(1, min(most, limits.max_nodes, limits.max_edges // EDGES_PER_NODE, room))
    fewest = min(FEWEST_NODES, most)
    sizes = torch.empty(count).uniform_(math.log(fewest), math.log(most)).exp().round().long()
    batch = torch.repeat_interleave(sizes)
    ids, firsts = torch.arange(len(batch)), (sizes.cumsum(0) - sizes)[batch]
    parents = (ids - 1 - _some(batch, 0.5) * torch.randint(1, 4, ids.shape)).maximum(firsts)
    ancestors = ids
    for _ in range(RING - 1):
        ancestors = parents[ancestors]
    sparse, children = (torch.rand(count) < 0.5)[batch], parents.bincount(minlength=len(ids))
    rings = sparse & _some(batch, 0.6) & (children < 2) & (children[ancestors] < 2)
    links = [torch.stack([ids, parents]), torch.stack([ids, ancestors])[:, rings]]
    density = torch.rand(count)[batch] ** 2
    for span in range(2, 1 + EDGES_PER_NODE // 2):
        chords = ~sparse & (torch.rand(len(ids)) < density ** (span / 4)) & (ids - span >= firsts)
        links.append(torch.stack([ids, ids - span])[:, chords])
    edges = to_undirected(remove_self_loops(torch.cat(links, 1))[0], num_nodes=len(ids))
    x = random_features(edges, batch, card)
    return mirrored(Graph(x, edges, batch=batch, **random_edge_fields(card, batch[edges[0]])))


def random_features(edge_index: Tensor, batch: Tensor, card: Card) -> Tensor:
    """Each graph has its own mix of features, another for its leaves, and its own tendency to runs.

    Rows are one-hot where the range is 0 to 1, as node labels are, and otherwise spread over the range.
    """
    graphs, ids = int(batch[-1]) + 1, torch.arange(len(batch))
    leaves = edge_index[1].bincount(minlength=len(ids)) == 1
    mix = torch.randn(2, graphs, card.features)[leaves.long(), batch]
    if card.feature_range == (0, 1):
        odds = UNEVEN * mix - EARLY * torch.arange(1, card.features + 1).log()
        x = F.one_hot(odds.softmax(1).multinomial(1)[:, 0], card.features).float()
    else:
        cap = card.limits.max_magnitude
        low, high = torch.tensor(card.feature_range).clamp(-cap, cap)
        x = low.lerp(high, (mix + torch.randn_like(mix)).sigmoid())
    x = with_random_codes(x, card.categories, batch)
    repeats = (torch.rand(graphs) < 0.5)[batch] & _some(batch, 1.0)
    return x[(ids * ~repeats).cummax(0).values]


def _some(batch: Tensor, most: float) -> Tensor:
    """A mask of nodes, with a share of up to `most` that is drawn for each graph."""
    return torch.rand(len(batch)) < most * torch.rand(int(batch[-1]) + 1)[batch]
