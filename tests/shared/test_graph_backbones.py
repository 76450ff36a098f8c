import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch_geometric.nn import ChebConv, GINConv, SAGEConv

from gmlaas import GmlaasError
from gmlaas_shared.backbones import GRAPH_BACKBONES, Network, Spec
from gmlaas_shared.backbones.adjacency import Adjacency
from gmlaas_shared.backbones.dugnn import wl_kernel
from gmlaas_shared.backbones.gic import Convolution
from gmlaas_shared.backbones.giunet import top_share
from gmlaas_shared.graphs.tensors import Graph

FEATURES = 5


def graph(labels, edges, both_ways=True):
    edge_index = torch.tensor(edges, dtype=torch.long).view(-1, 2).T
    if both_ways:
        edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
    x = F.one_hot(torch.tensor(labels), FEATURES).float()
    return Graph(x, edge_index, batch=torch.zeros(len(x), dtype=torch.long))


def ring(nodes, label=0):
    return graph([label] * nodes, [(i, (i + 1) % nodes) for i in range(nodes)])


GRAPHS = {
    "one node": graph([1], []),
    "one node with a loop": graph([2], [(0, 0)], both_ways=False),
    "no edges": graph([0, 1, 1, 4], []),
    "loops, repeats and one-way edges": graph(
        [0, 1, 2, 3], [(0, 0), (0, 1), (0, 1), (2, 1)], both_ways=False
    ),
    "a ring": ring(7),
    "a path full of ties": graph([3] * 14 + [1], [(i, i + 1) for i in range(14)]),
}
ALL = Graph.join(list(GRAPHS.values()))


@pytest.fixture(params=GRAPH_BACKBONES)
def model(request):
    return network(request.param)


def network(arch):
    torch.manual_seed(0)
    model = Network(Spec(task="graph", arch=arch, features=FEATURES, classes=3))
    for _ in range(10):  # moves batch norm's statistics off their start
        model(**ALL.arrays())
    return model.eval()


def test_a_graph_gets_the_same_logits_alone_and_in_any_company(model):
    alone = torch.cat([model(one.x, one.edge_index) for one in GRAPHS.values()])
    assert len(alone.unique(dim=0)) == len(GRAPHS)
    rows, loud = torch.tensor([5, 0, 3, 3, 1, 4, 2]), ring(30)
    company = Graph.join([ALL.take(rows), Graph(1e6 * loud.x, loud.edge_index, batch=loud.batch)])
    torch.testing.assert_close(model(**company.arrays())[:-1], alone[rows])


def test_numbering_changes_nothing(model):
    one = GRAPHS["a path full of ties"]
    order = torch.randperm(len(one.x))
    torch.testing.assert_close(model(one.x[order], order.argsort()[one.edge_index]), model(**one.arrays()))


def test_size_is_seen_where_every_node_looks_alike(model):
    small, large = model(**Graph.join([ring(6), ring(60)]).arrays())
    assert not torch.allclose(small, large, atol=1e-3)


def test_any_graph_alone_trains_and_gradients_reach_its_features(model):
    for training in (False, True):
        for name, one in GRAPHS.items():
            x = (one.x + 0.1 * torch.randn_like(one.x)).requires_grad_()
            model.train(training)(x, one.edge_index, one.batch).square().sum().backward()
            assert x.grad.isfinite().all() and x.grad.any(), name
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_the_largest_features_on_the_densest_graphs_give_finite_logits(model):
    for weight in model.parameters():
        weight.detach().mul_(3)  # training grows them
    complete = torch.cartesian_prod(torch.arange(100), torch.arange(100)).T
    for edges in (complete, torch.zeros(2, 50_000, dtype=torch.long)):
        with torch.no_grad():
            assert model(1e6 * torch.randn(100, FEATURES).sign(), edges).isfinite().all()


def test_no_step_is_quadratic_in_the_nodes(model):
    nodes = 20_000
    star = torch.stack([torch.zeros(nodes, dtype=torch.long), torch.arange(nodes)])
    with torch.no_grad(), profile(profile_memory=True) as trace:
        assert model(torch.rand(nodes, FEATURES), torch.cat([star, star.flip(0)], 1)).isfinite().all()
    assert nodes < max(event.self_cpu_memory_usage for event in trace.events()) < nodes**2 / 10


def test_a_tap_sees_every_node_and_its_result_goes_on(model):
    seen = []
    plain = model.embed(**ALL.arrays(), tap=lambda depth, h: seen.append((depth, *h.shape)) or h)
    assert seen == [(depth, len(ALL.x), width) for depth, width in enumerate(model.widths)]
    assert model.readout(plain, ALL.batch).equal(model(**ALL.arrays()))
    for at in range(len(seen)):
        moved = model.embed(**ALL.arrays(), tap=lambda depth, h, at=at: h + (depth == at))
        assert not torch.allclose(model.readout(moved, ALL.batch), model(**ALL.arrays()))


@pytest.mark.gpu
def test_a_gpu_gives_the_same_logits(model):
    expected, inputs = model(**ALL.arrays()), {name: t.cuda() for name, t in ALL.arrays().items()}
    torch.testing.assert_close(model.cuda()(**inputs).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_sizes_default_by_architecture_and_graph_backbones_refuse_other_tasks():
    sizes = {"features": 3, "classes": 2}
    dugnn = Spec(task="graph", arch="dugnn", hidden=None, **sizes)
    assert (dugnn.hidden, dugnn.layers) == (32, 5)
    assert Network(Spec(task="graph", arch="dugnn", layers=2, **sizes)).widths == [32, 32]
    assert Network(Spec(task="node", arch="sage", layers=None, **sizes)).widths == [64, 2]
    with pytest.raises(GmlaasError, match="gin is for the graph task, not the link task; choose from gcn"):
        Network(Spec(task="link", arch="gin", **sizes))
    with pytest.raises(GmlaasError, match="multiple of its 4 branches"):
        Network(Spec(task="graph", arch="inception", hidden=10, **sizes))


def test_sparse_products_and_their_derivatives_equal_dense_ones():
    torch.manual_seed(0)
    source, target = torch.randint(5, (2, 20))
    dense = torch.zeros(6, 6).index_put((target, source), torch.ones(20), accumulate=True)
    rows, columns = dense.sum(1, keepdim=True).clamp(min=1), dense.sum(0).clamp(min=1)
    plain, kept = Adjacency(source, target, 6), torch.tensor([True, False, True, True, False, True])
    for sparse, expected in [
        (plain, dense),
        (plain.averaging(), dense / rows),
        (plain.normalised(), dense / (rows * columns).sqrt()),
        (plain.among(kept), dense[kept][:, kept]),
    ]:
        torch.testing.assert_close(sparse @ torch.eye(len(expected)), expected)
        h = torch.randn(len(expected), 2, dtype=torch.double, requires_grad=True)
        assert torch.autograd.gradcheck(sparse.__matmul__, h, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(sparse.__matmul__, h)


def first_layer(arch, graphs):
    model, outputs = network(arch), []
    model.embed(**graphs.arrays(), tap=lambda _, h: outputs.append(h) or h)
    return model.encoder.layers[0], outputs[0]


def test_gin_and_sage_layers_equal_pygs():
    layer, ours = first_layer("gin", ALL)
    conv = GINConv(torch.nn.Identity())
    torch.testing.assert_close(ours, layer.second(layer.first(conv(ALL.x, ALL.edge_index)).relu()).relu())

    layer, ours = first_layer("sage", ALL)
    conv = SAGEConv(FEATURES, 32, bias=False)
    conv.lin_r.weight.data, conv.lin_l.weight.data = layer.linear.weight.chunk(2, dim=1)
    torch.testing.assert_close(ours, layer.norm(conv(ALL.x, ALL.edge_index)).relu())


def test_inception_branches_are_chebyshev_filters_of_rising_order():
    path = GRAPHS["a path full of ties"]
    (layer, ours), filtered = first_layer("inception", path), []
    for order, branch in enumerate(layer.branches):
        conv = ChebConv(FEATURES, 16, order + 1, bias=False)
        for k, weight in enumerate(branch.weight.split(FEATURES, dim=1)):
            conv.lins[k].weight.data = (-1) ** k * weight  # PyG's scaled Laplacian is minus our adjacency
        filtered.append(conv(path.x, path.edge_index, lambda_max=2.0))
    torch.testing.assert_close(ours, layer.norm(torch.cat(filtered, dim=1)).relu())


def test_gic_encodes_the_gradients_of_its_mixtures_likelihood():
    torch.manual_seed(0)
    layer, h, encoded = Convolution(FEATURES, 8).eval(), torch.randn(6, FEATURES), []
    mixture = layer.mixture
    for weight in (mixture.log_deviations, mixture.log_weights):
        torch.nn.init.normal_(weight, std=0.3)
    layer.around.register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0]))
    layer(h, Adjacency(*ring(6).edge_index, 6))

    deviations = mixture.log_deviations.exp()
    densities = torch.distributions.Normal(mixture.means, deviations).log_prob(mixture.project(h).T)
    likelihood = (mixture.log_weights + densities.sum(1)).logsumexp(0).sum()
    by_means, by_deviations = torch.autograd.grad(likelihood, [mixture.means, mixture.log_deviations])
    torch.testing.assert_close(encoded[0].sum(0), torch.cat([by_means * deviations, by_deviations]).flatten())


def test_giunet_keeps_four_fifths_of_each_graph_and_their_ties():
    scores = [[3, 1, 2, 5, 4], [-9], [*range(20, 10, -1)], [7, 6, 6, 8, 9]]
    batch = torch.repeat_interleave(torch.tensor([len(one) for one in scores]))
    flat = torch.tensor([score for one in scores for score in one]).float()
    assert flat[~top_share(flat, batch)].tolist() == [1, 12, 11]


def test_the_wl_kernel_counts_shared_subtrees():
    path = graph([0, 0, 0], [(0, 1), (1, 2)])
    kernel = wl_kernel(**Graph.join([ring(4), ring(9), ring(4, label=1), path]).arrays())
    # The ring has 4 of one colour in each round. The path shares 3 at first, then its middle node, then none.
    shared = (4 * 3 + 4 * 1) / (4 * 4**2 * (3**2 + 3 * (1 + 2**2))) ** 0.5
    torch.testing.assert_close(kernel[0], torch.tensor([1, 1, 0, shared]))
