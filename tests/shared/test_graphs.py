from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.utils import k_hop_subgraph, subgraph

from gmlaas_attacker.queries.pieces import separated
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.query import Query


def random_graph(seed, nodes=30, edges=50):
    """Directed, with loops and repeated edges. A node's only feature is its id."""
    generator = torch.Generator().manual_seed(seed)
    return Graph(torch.arange(nodes).float()[:, None], torch.randint(nodes, (2, edges), generator=generator))


def as_one(graph):
    return replace(graph, batch=graph.owners)


def listed(graph):
    return {name: array.tolist() for name, array in graph.arrays().items()}


@pytest.mark.parametrize("seed", range(5))
def test_subgraph_and_neighbourhood_agree_with_pyg(seed):
    graph = random_graph(seed)
    nodes = torch.randperm(30, generator=torch.Generator().manual_seed(seed))[:17]
    part = graph.subgraph(nodes)
    assert part.x.equal(graph.x[nodes])
    assert part.edge_index.equal(subgraph(nodes, graph.edge_index, relabel_nodes=True, num_nodes=30)[0])

    around = graph.neighbourhood(seed, hops=2)
    ids = around.x[:, 0].long()
    expected_nodes, expected_edges, *_ = k_hop_subgraph(seed, 2, graph.edge_index, num_nodes=30)
    assert ids[0] == seed
    assert ids.sort().values.equal(expected_nodes)
    assert ids[around.edge_index].equal(expected_edges)


def test_take_undoes_join_and_may_repeat_a_graph():
    parts = [as_one(random_graph(seed, nodes=4 + seed, edges=3 * seed)) for seed in range(4)]
    order = [2, 0, 2, 3]
    taken = Graph.join(parts).take(torch.tensor(order))
    assert listed(taken) == listed(Graph.join([parts[row] for row in order]))
    assert taken.sizes.tolist() == [6, 4, 6, 7]


def test_pairs_follow_their_nodes():
    graph = replace(random_graph(0), pairs=torch.tensor([[3, 9, 5, 7], [5, 3, 20, 7]]))
    assert graph.subgraph(torch.tensor([9, 5, 3])).pairs.tolist() == [[2, 0], [1, 2]]
    assert graph.take(torch.tensor([2, 0])).pairs.tolist() == [[5, 3], [20, 5]]
    assert graph.neighbourhood(1, hops=2).pairs.tolist() == [[0], [1]]
    assert graph.neighbourhood(3, hops=2).pairs.tolist() == [[0], [0]]
    assert Graph.join([graph, graph]).pairs[:, 4].tolist() == [33, 35]


def test_rows_named_by_node_ids_follow_their_nodes():
    graph = replace(random_graph(0), nodes=torch.tensor([9, 3, 20]))
    around = graph.neighbourhood(2, hops=1)
    assert around.x[around.nodes].tolist() == [[20]]
    assert graph.rows_among(np.array([20, 9])).tolist() == [0, 2]
    assert graph.subgraph(torch.tensor([20, 9])).nodes.tolist() == [1, 0]


def test_a_pair_keeps_both_its_nodes_and_no_more_under_a_tight_limit():
    graph = replace(random_graph(0, edges=300), pairs=torch.tensor([[3], [5]]))
    assert graph.neighbourhood(0, hops=2, max_nodes=1).x.tolist() == [[3], [5]]


def test_no_graphs_have_no_rows():
    assert as_one(random_graph(0)).take(torch.tensor([], dtype=torch.long)).rows == 0


def test_parts_whose_rows_are_of_different_kinds_do_not_join():
    with pytest.raises(ValueError, match="only some have batch"):
        Graph.join([random_graph(0), as_one(random_graph(1))])


def test_arrays_and_tensors_give_the_same():
    graph = Graph.join([as_one(random_graph(seed)) for seed in range(3)])
    query, rows = graph.query(), np.array([2, 1])
    assert listed(query.take(rows)) == listed(graph.take(rows))
    assert listed(query.neighbourhood(1, 0, max_nodes=9)) == listed(graph.neighbourhood(1, 0, max_nodes=9))
    assert listed(Query.join([query, query])) == listed(Graph.join([graph, graph]))


def test_gradients_reach_the_features():
    graph = as_one(random_graph(0, nodes=3))
    graph.x.requires_grad_()
    Graph.join([graph, graph]).take(torch.tensor([1, 1, 0])).x.sum().backward()
    assert graph.x.grad.tolist() == [[3], [3], [3]]


def test_an_edge_field_is_carried_by_every_operation():
    def weights_of(graph):
        return 100 * graph.x[graph.edge_index[0], 0] + graph.x[graph.edge_index[1], 0]

    plain = random_graph(0)
    graph = Graph(plain.x, plain.edge_index, edge_weight=weights_of(plain))
    joined = Graph.join([as_one(graph), as_one(graph.subgraph(torch.arange(29, 9, -1)))])
    results = [joined, joined.take(torch.tensor([1, 0, 1])), graph.neighbourhood(0, 3, max_edges=2)]
    rising, other = graph.edge_index[0] < graph.edge_index[1], random_graph(1)
    masked, reordered = graph.keep_edges(rising), graph.keep_edges(np.array([7, 2]))
    rewired = graph.with_edges(other.edge_index, edge_weight=weights_of(other))
    for result in [*results, masked, reordered, rewired, separated(graph, torch.arange(30) // 10)]:
        assert len(result.edge_weight) > 0
        assert result.edge_weight.equal(weights_of(result))
    assert masked.edge_index.equal(graph.edge_index[:, rising])
    assert reordered.edge_index.equal(graph.edge_index[:, [7, 2]])
    assert rewired.edge_index.equal(other.edge_index)
    with pytest.raises(ValueError, match="new edges need edge_weight too"):
        graph.with_edges(other.edge_index)  # as many as before, so no length would show it


def test_targets_follow_their_nodes():
    graph = replace(random_graph(0), targets=torch.tensor([7, 3, 20]))
    joined = Graph.join([graph, graph])
    assert joined.rows == 6
    assert joined.x[joined.targets, 0].tolist() == [7, 3, 20] * 2
    assert graph.take(torch.tensor([2])).targets.tolist() == [20]
    assert graph.subgraph(torch.tensor([3, 1, 7])).targets.tolist() == [2, 0]
    around = graph.neighbourhood(1, hops=2)
    assert around.rows == 1
    assert around.x[around.targets, 0].tolist() == [3]
