"""Models in the shapes of PyG's examples answer as they do for their owners, or import says why not."""

import numpy as np
import pytest
import torch
from tests.importing import shapes
from tests.importing.tiny import saved, write_dataset
from torch_geometric import transforms as T
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DenseDataLoader

import gmlaas
from gmlaas import GmlaasError
from gmlaas_server.inference.predictor import load_predictor
from gmlaas_shared.datasets import load_dataset
from gmlaas_shared.query import Query


def each_graph(data, transform):
    graphs = [data.subgraph(data.batch == row) for row in data.batch.unique()]
    return [transform(Data(each.x, each.edge_index, each.edge_attr)) for each in graphs]


def plain(model, data):
    return model(data.x, data.edge_index)


def pooled(model, data):
    return model(data.x, data.edge_index, data.batch)


def dense(model, data):
    (padded,) = DenseDataLoader(each_graph(data, T.ToDense(64)), batch_size=100)
    return model(padded.x, padded.adj, padded.mask)[0]


def normalised(model, data):
    return model(data.x, T.ToSparseTensor()(T.GCNNorm()(data)).adj_t)


def from_a_global(model, data):
    shapes.graph.update(data)
    return shapes.Sgc.forward(model)


def by_hop(model, data):
    data = T.SIGN(2)(data)
    return shapes.Sign.forward(model, [data.x, data.x1, data.x2])


def coded(model, data):
    return model(data.x.long(), data.edge_index, data.edge_attr.long()[:, 0], data.batch)


def with_walks(model, data):
    data = Batch.from_data_list(each_graph(data, T.AddRandomWalkPE(4, "pe")))
    return model(data.x.long(), data.pe, data.edge_index, data.edge_attr.long()[:, 0], data.batch)


def with_fields(*names):
    return lambda model, data: model(data.x, data.edge_index, *(data[name] for name in names))


def links(model, data):
    scores = model.decode(model.encode(data.x, data.edge_index), data.pairs)
    return torch.stack([0 * scores, scores], 1)


# The factory, its data's traits, how its owner calls it, and its transforms. A `Served` one is a wrapper.
TAKEN = {
    "gcn": ("Gcn", "edge_weight", with_fields("edge_weight"), []),
    "gat": ("Gat", "", plain, []),
    "reddit": ("reddit", "", plain, []),
    "dir_gnn": ("DirGnn", "", plain, []),
    "link_pred": ("LinkPred", "links", links, []),
    "mutag_gin": ("MutagGin", "graphs", lambda m, d: m(d.x, d.edge_index, d.batch, 24), []),
    "upfd": ("Upfd", "graphs", pooled, []),
    "topk_pool": ("TopkPool", "graphs", lambda model, data: model(data), []),
    "diff_pool": ("DiffPool", "graphs", dense, ["ToDense(64)"]),
    "gcn2": ("Gcn2", "", normalised, ["GCNNorm", "ToSparseTensor"]),
    "sgc": ("ServedSgc", "", from_a_global, []),
    "sign": ("ServedSign", "", by_hop, []),
    "pna": ("Pna", "graphs codes values", coded, []),
    "attentive_fp": ("attentive_fp", "graphs edge_attr values", with_fields("edge_attr", "batch"), []),
    "graph_gps": ("GraphGps", "graphs codes values", with_walks, ["AddRandomWalkPE(4, attr_name='pe')"]),
    "node regression": ("NodeRegression", "values", lambda model, data: plain(model, data)[:, None], []),
    "ppi": ("Ppi", "labels", plain, []),
    "deepgcn": ("DeepGcn", "edge_attr labels", with_fields("edge_attr"), []),
    "rgcn": ("Rgcn", "edge_type", with_fields("edge_type"), []),
}
REFUSED = {
    "hgt": ("Hgt", "", "heterogeneous"),
    "hetero_link_pred": ("hetero_link_pred", "links", "heterogeneous"),
    "tgn": ("tgn", "links", "temporal"),
    "linkx": ("linkx", "", "weights for each node of its own graph"),
    "lightgcn": ("lightgcn", "links", "weights for each node of its own graph"),
    "rgcn without features": ("FeaturelessRgcn", "edge_type", "weights for each node of its own graph"),
    "sgc without a wrapper": ("Sgc", "", r"takes no arguments.* subclass with forward\(x, edge_index\)"),
    "graph_gps without its transform": ("GraphGps", "graphs codes values", "takes pe.* --transform"),
}


def imported(factory, traits, folder, transforms=()):
    torch.manual_seed(0)
    model, task = getattr(shapes, factory)(), "link" if traits == "links" else None
    dataset = write_dataset(folder / "data.npz", *traits.split())
    source = {"weights": saved(model, folder / "weights.pt"), "dataset": dataset, "task": task}
    gmlaas.import_model(f"{shapes.__file__}:{factory}", out=folder / "m", transforms=transforms, **source)
    return model, load_dataset(dataset, task)


@pytest.mark.parametrize("name", TAKEN)
def test_it_is_served_with_its_owners_answers(name, tmp_path):
    factory, traits, call, transforms = TAKEN[name]
    model, data = imported(factory, traits, tmp_path, transforms)
    predictor = load_predictor(tmp_path / "m", "cpu")
    with torch.no_grad():
        expected = call(model, Data(**data.graph.arrays()))
    np.testing.assert_allclose(predictor.logits(data.graph.query()), expected, atol=1e-5)
    assert predictor.network.spec.edge_inputs == data.schema.edge_inputs
    # Of tied nodes, TopKPooling keeps one that depends on the whole batch.
    assert predictor.network.recipe.keeps_apart or name == "topk_pool"
    isolated = data.graph.neighbourhood(0, 0, max_nodes=2, max_edges=0).query()
    bare = Query(isolated.x, pairs=isolated.pairs, batch=isolated.batch)
    assert predictor.logits(bare).shape == (1, data.classes)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_cause(name, tmp_path):
    factory, traits, cause = REFUSED[name]
    with pytest.raises(GmlaasError, match=cause):
        imported(factory, traits, tmp_path)
