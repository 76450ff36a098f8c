"""Built-in networks on edge inputs, coded columns and targets, and a regression's units."""

from dataclasses import replace

import pytest
import torch
from torch_geometric.nn import GCNConv, RGCNConv

from gmlaas_shared.backbones import BACKBONES, GRAPH_BACKBONES, Network, Spec
from gmlaas_shared.backbones.serving import lay_out_for_serving
from gmlaas_shared.card import InputSchema
from gmlaas_shared.graphs.tensors import Graph

SCHEMA = InputSchema(
    categories=(4, 0, 3), edge_features=2, edge_categories=(0, 5), edge_weights=True, edge_types=3
)
READS = {
    "gcn": ["edge_weight"],
    "sage": ["edge_weight"],
    "gin": ["edge_weight"],
    "rgcn": ["edge_type"],
    "gine": ["edge_attr", "edge_weight", "edge_type"],
}
EVERY = [("node", arch) for arch in BACKBONES] + [("graph", arch) for arch in GRAPH_BACKBONES]


def graph(seed, task="node", nodes=9, edges=30):
    torch.manual_seed(seed)
    x = torch.stack([torch.randint(4, (nodes,)), torch.randn(nodes), torch.randint(3, (nodes,))], 1)
    return Graph(
        x,
        torch.randint(nodes, (2, edges)),
        edge_attr=torch.stack([torch.randn(edges), torch.randint(5, (edges,))], 1),
        edge_weight=torch.rand(edges) + 0.1,
        edge_type=torch.randint(3, (edges,)),
        batch=torch.zeros(nodes, dtype=torch.long) if task == "graph" else None,
    )


def network(task, arch, schema=SCHEMA, **rest):
    torch.manual_seed(0)
    return Network(Spec(task=task, arch=arch, features=3, classes=2, **schema.schema_fields(), **rest)).eval()


@pytest.mark.parametrize(("task", "arch"), EVERY)
def test_a_network_reads_just_the_edge_inputs_of_its_spec(task, arch):
    model, one, other = network(task, arch), graph(1, task), graph(2, task)
    assert model.spec.edge_inputs == READS.get(arch, [])
    for name, values in other.edge_fields().items():
        unchanged = replace(one, **{name: values}).logits(model).equal(one.logits(model))
        assert unchanged == (name not in model.spec.edge_inputs)
    apart = torch.cat([one.logits(model), other.logits(model)])
    lay_out_for_serving(model)
    torch.testing.assert_close(Graph.join([one, other]).logits(model), apart)


@pytest.mark.parametrize(("task", "arch"), [each for each in EVERY if each[1] in READS])
def test_any_weights_that_a_query_may_hold_give_finite_logits(task, arch):
    model, one = network(task, arch), graph(1, task)
    for weights in (torch.zeros(30), torch.full((30,), -1e6), torch.randn(30).sign() * 1e6):
        assert replace(one, edge_weight=weights).logits(model).isfinite().all()


def test_a_missing_edge_input_is_named_unless_there_are_no_edges():
    model, one = network("node", "gine"), graph(1)
    with pytest.raises(TypeError, match="needs edge_attr="):
        model(one.x, one.edge_index)
    assert model(one.x, one.edge_index[:, :0]).shape == (9, 2)


def test_a_weighted_gcn_and_an_rgcn_are_those_of_pyg():
    one, plain = graph(1), SCHEMA.model_copy(update={"categories": ()})
    one = one.keep_edges(one.edge_index[0] != one.edge_index[1])
    ours, theirs = network("node", "gcn", plain, layers=1), GCNConv(3, 2)
    theirs.load_state_dict(ours.encoder.convs[0].state_dict())
    torch.testing.assert_close(one.logits(ours), theirs(one.x, one.edge_index, one.edge_weight))

    ours, theirs = network("node", "rgcn", plain, layers=1), RGCNConv(3, 2, 3)
    layer = ours.encoder.convs[0]
    by_type = layer.by_type.weight.view(3, 2, 3).transpose(1, 2)
    theirs.load_state_dict({"weight": by_type, "root": layer.own.weight.T, "bias": layer.own.bias})
    torch.testing.assert_close(one.logits(ours), theirs(one.x, one.edge_index, one.edge_type))


def test_codes_are_names_and_not_amounts():
    embed = network("node", "gcn").embedding
    rows = embed(torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0], [0, 1, 0], [0, 2, 0]]))
    assert not torch.allclose(rows[2] - rows[1], rows[1] - rows[0], atol=1e-3)
    torch.testing.assert_close(rows[4] - rows[3], rows[3] - rows[0])


def test_targets_choose_rows_in_the_units_of_the_training_labels():
    model, one = network("node", "gine", kind="values"), graph(1)
    standard = one.logits(model)
    model.standardise(torch.tensor([[1000.0, 7], [3000, 7], [torch.nan, 7]]))
    targets = torch.tensor([4, 0, 4])
    expected = standard * torch.tensor([1000, 1]) + torch.tensor([2000, 7])
    torch.testing.assert_close(replace(one, targets=targets).logits(model.twin(0).eval()), expected[targets])
    assert model.loss(expected + torch.tensor([1000, 1]), expected).item() == pytest.approx(1)
