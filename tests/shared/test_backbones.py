import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.backbones.serving import lay_out_for_serving

PLAIN = {
    "gcn": lambda: [GCNConv(5, 16), GCNConv(16, 3)],
    "gat": lambda: [GATConv(5, 2, heads=8), GATConv(16, 3)],
    "sage": lambda: [SAGEConv(5, 16), SAGEConv(16, 3)],
}


@pytest.mark.parametrize(
    "edges", [0, 40, 30_000], ids=["isolated", "directed with loops and repeats", "many"]
)
@pytest.mark.parametrize("arch", PLAIN)
def test_outputs_and_gradients_equal_plain_pyg(arch, edges):
    torch.manual_seed(0)
    model = Network(Spec(task="node", arch=arch, features=5, classes=3, hidden=16))
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    first, second = plain = torch.nn.ModuleList(PLAIN[arch]())
    plain.load_state_dict(model.encoder.convs.state_dict())
    nodes = max(10, edges // 4)
    x, edge_index = torch.randn(nodes, 5, requires_grad=True), torch.randint(nodes - 2, (2, edges))

    ours, theirs = model(x, edge_index), second(first(x, edge_index).relu(), edge_index)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sin().sum(), x) for out in (ours, theirs)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("density", [0, 0.01, 1])
@pytest.mark.parametrize(("task", "arch"), [*(("node", arch) for arch in PLAIN), ("graph", "gin")])
def test_the_layout_for_serving_changes_only_rounding(task, arch, density):
    torch.manual_seed(0)
    model = Network(Spec(task=task, arch=arch, features=300, classes=3))
    x = torch.randn(12, 300) * (torch.rand(12, 300) < density)
    x[[0, 5, 11]] = 0
    graphs = [torch.randint(12, (2, edges)) for edges in (0, 30)]
    model(torch.randn(12, 300), graphs[1])  # gives batch norm its statistics
    expected = [model.eval()(x, edge_index) for edge_index in graphs]
    lay_out_for_serving(model)
    with torch.inference_mode():
        torch.testing.assert_close([model(x, edge_index) for edge_index in graphs], expected)


@pytest.mark.parametrize("arch", PLAIN)
def test_a_seed_draws_and_redraws_the_weights_of_plain_pyg(arch):
    weights = []
    for build in (
        lambda: Network(Spec(task="node", arch=arch, features=5, classes=3, hidden=16)).encoder.convs,
        lambda: torch.nn.ModuleList(PLAIN[arch]()),
    ):
        torch.manual_seed(0)
        (convs := build())[-1].reset_parameters()
        weights.append(convs.state_dict())
    torch.testing.assert_close(*weights)
