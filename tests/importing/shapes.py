"""Small models with the layers, signatures and outputs of 24 of PyG's examples."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator

NODES, FEATURES, CLASSES, WIDTH = 40, 5, 3, 8
ATOMS, BONDS, RELATIONS = 12, 5, 3


class Gcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = pyg.GCNConv(FEATURES, WIDTH), pyg.GCNConv(WIDTH, CLASSES)

    def forward(self, x, edge_index, edge_weight=None):
        return self.last(self.first(x, edge_index, edge_weight).relu(), edge_index, edge_weight)


class OneLayer(nn.Module):
    def forward(self, x, edge_index):
        return self.conv(F.dropout(x, 0.5, self.training), edge_index)


class Gat(OneLayer):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GATConv(FEATURES, CLASSES, heads=2, concat=False, dropout=0.5)


def reddit():
    return pyg.GraphSAGE(FEATURES, WIDTH, 2, CLASSES)


class DirGnn(OneLayer):
    def __init__(self):
        super().__init__()
        self.conv = pyg.DirGNNConv(pyg.SAGEConv(FEATURES, CLASSES))


class LinkPred(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(FEATURES, WIDTH)

    def encode(self, x, edge_index):
        return self.conv(x, edge_index)

    def decode(self, z, edge_label_index):
        return z[edge_label_index].prod(0).sum(-1) - 0.3


class MutagGin(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = pyg.GINConv(pyg.MLP([FEATURES, WIDTH, WIDTH])), nn.Linear(WIDTH, CLASSES)

    def forward(self, x, edge_index, batch, batch_size):
        return self.head(pyg.global_add_pool(self.conv(x, edge_index), batch, size=batch_size))


class Upfd(nn.Module):
    """Each graph's first node is its root."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = pyg.SAGEConv(FEATURES, WIDTH), nn.Linear(WIDTH + FEATURES, CLASSES)

    def forward(self, x, edge_index, batch):
        roots = F.pad(batch.diff(), (1, 0), value=1).bool()
        pooled = pyg.global_max_pool(self.conv(x, edge_index), batch)
        return self.head(torch.cat([pooled, x[roots]], 1)).log_softmax(-1)


class TopkPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.pool = pyg.GraphConv(FEATURES, WIDTH), pyg.TopKPooling(WIDTH, 0.8)
        self.last = pyg.GraphConv(WIDTH, CLASSES)

    def forward(self, data):
        h, edges, _, batch, _, _ = self.pool(
            self.conv(data.x, data.edge_index), data.edge_index, None, data.batch
        )
        return pyg.global_mean_pool(self.last(h, edges), batch).log_softmax(-1)


class DiffPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.assign = pyg.DenseSAGEConv(FEATURES, WIDTH), pyg.DenseSAGEConv(FEATURES, 2)
        self.last = pyg.DenseSAGEConv(WIDTH, CLASSES)

    def forward(self, x, adj, mask=None):
        h, adj, *losses = pyg.dense_diff_pool(self.embed(x, adj, mask), adj, self.assign(x, adj, mask), mask)
        return self.last(h, adj).mean(1).log_softmax(-1), *losses


class Gcn2(nn.Module):
    """It takes a sparse matrix that was normalised beforehand."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.conv = pyg.GCN2Conv(WIDTH, 0.1, 0.5, 1, normalize=False)

    def forward(self, x, adj_t):
        start = self.first(x).relu()
        return self.last(self.conv(start, start, adj_t)).log_softmax(-1)


class Sgc(nn.Module):
    """It reads its graph from a global."""

    def __init__(self):
        super().__init__()
        self.conv = pyg.SGConv(FEATURES, CLASSES, K=2, cached=True)

    def forward(self):
        return self.conv(graph.x, graph.edge_index).log_softmax(1)


graph = Data()


class ServedSgc(Sgc):
    def forward(self, x, edge_index):
        return self.conv(x, edge_index).log_softmax(1)


class Sign(nn.Module):
    def __init__(self):
        super().__init__()
        self.by_hop = nn.ModuleList(nn.Linear(FEATURES, CLASSES) for _ in range(3))

    def forward(self, xs):
        return sum(layer(x) for layer, x in zip(self.by_hop, xs, strict=True)).log_softmax(-1)


class ServedSign(Sign):
    def forward(self, data):
        data = transforms.SIGN(2)(data)
        return super().forward([data.x, data.x1, data.x2])


class Pna(nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(ATOMS, WIDTH), nn.Embedding(BONDS, WIDTH)
        scalers, degrees = ["identity", "amplification"], torch.tensor([0, 4, 9, 2])
        self.conv = pyg.PNAConv(WIDTH, 1, ["mean", "max"], scalers, degrees, edge_dim=WIDTH)

    def forward(self, x, edge_index, edge_attr, batch):
        return pyg.global_add_pool(
            self.conv(self.atoms(x.squeeze()), edge_index, self.bonds(edge_attr)), batch
        )


def attentive_fp():
    return pyg.AttentiveFP(FEATURES, WIDTH, 1, edge_dim=2, num_layers=2, num_timesteps=1, dropout=0.2)


class GraphGps(nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(ATOMS, WIDTH), nn.Embedding(BONDS, WIDTH)
        self.walks, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 1)
        self.conv = pyg.GPSConv(WIDTH, pyg.GINEConv(nn.Linear(WIDTH, WIDTH)), heads=2)

    def forward(self, x, pe, edge_index, edge_attr, batch):
        h = self.atoms(x.squeeze(-1)) + self.walks(pe)
        h = self.conv(h, edge_index, batch, edge_attr=self.bonds(edge_attr))
        return self.head(pyg.global_add_pool(h, batch))


class NodeRegression(OneLayer):
    def __init__(self):
        super().__init__()
        self.conv = pyg.SAGEConv(FEATURES, 1)

    def forward(self, x, edge_index):
        return super().forward(x, edge_index).squeeze(-1)


class Ppi(Gat):
    def __init__(self):
        super().__init__()
        self.skip = nn.Linear(FEATURES, CLASSES)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index) + self.skip(x)


class DeepGcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.edges = nn.Linear(FEATURES, CLASSES), nn.Linear(2, CLASSES)
        conv = pyg.GENConv(CLASSES, CLASSES, aggr="softmax", learn_t=True, norm="layer")
        self.layer = pyg.DeepGCNLayer(conv, nn.LayerNorm(CLASSES), nn.ReLU(), block="res+", dropout=0.1)

    def forward(self, x, edge_index, edge_attr):
        return self.layer(self.nodes(x), edge_index, self.edges(edge_attr))


class Rgcn(nn.Module):
    """Unlike the example, on nodes that have features."""

    def __init__(self, inputs=FEATURES):
        super().__init__()
        self.conv = pyg.RGCNConv(inputs, CLASSES, RELATIONS, num_bases=2)

    def forward(self, x, edge_index, edge_type):
        return self.conv(x, edge_index, edge_type).log_softmax(1)


class FeaturelessRgcn(Rgcn):
    def __init__(self):
        super().__init__(NODES)

    def forward(self, edge_index, edge_type):
        return super().forward(None, edge_index, edge_type)


METADATA = (["user", "film"], [("user", "rates", "film"), ("film", "is_rated_by", "user")])


class Hgt(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.HGTConv(FEATURES, CLASSES, METADATA)

    def forward(self, x_dict, edge_index_dict):
        return self.conv(x_dict, edge_index_dict)["user"]


def hetero_link_pred():
    return pyg.to_hetero(pyg.GraphSAGE(FEATURES, WIDTH, 1), METADATA)


def tgn():
    return pyg.TGNMemory(NODES, 2, WIDTH, WIDTH, IdentityMessage(2, WIDTH, WIDTH), LastAggregator())


def linkx():
    return pyg.LINKX(NODES, FEATURES, WIDTH, CLASSES, num_layers=1)


def lightgcn():
    return pyg.LightGCN(NODES, WIDTH, num_layers=1)
