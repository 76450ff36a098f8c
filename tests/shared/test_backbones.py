import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from gmlaas_shared.backbones import Network, Spec

PLAIN = {
    "gcn": lambda: [GCNConv(5, 16), GCNConv(16, 3)],
    "gat": lambda: [GATConv(5, 2, heads=8), GATConv(16, 3)],
    "sage": lambda: [SAGEConv(5, 16), SAGEConv(16, 3)],
}


@pytest.mark.parametrize("edges", [0, 40], ids=["isolated", "directed with loops and repeats"])
@pytest.mark.parametrize("arch", PLAIN)
def test_outputs_and_gradients_equal_plain_pyg(arch, edges):
    torch.manual_seed(0)
    model = Network(Spec(task="node", arch=arch, features=5, classes=3, hidden=16))
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    first, second = plain = torch.nn.ModuleList(PLAIN[arch]())
    plain.load_state_dict(model.encoder.convs.state_dict())
    x, edge_index = torch.randn(10, 5, requires_grad=True), torch.randint(8, (2, edges))

    ours, theirs = model(x, edge_index), second(first(x, edge_index).relu(), edge_index)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sin().sum(), x) for out in (ours, theirs)), atol=1e-3, rtol=1e-3
    )
