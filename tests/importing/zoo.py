"""Models as their owners write them, in architectures that gmlaas does not have."""

import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg


class Appnp(nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.first, self.last = nn.Linear(64, hidden), nn.Linear(hidden, 10)
        self.spread = pyg.APPNP(K=5, alpha=0.2, cached=True)

    def forward(self, x, edge_index):
        x = F.dropout(self.first(x).relu(), 0.2, self.training)
        return self.spread(self.last(x), edge_index).log_softmax(1)


class Gcnii(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = pyg.Linear(-1, 16), nn.LazyLinear(10)
        self.convs = nn.ModuleList(pyg.GCN2Conv(16, 0.3, 0.5, depth, cached=True) for depth in (1, 2))

    def forward(self, x, edge_index):
        x = start = self.first(x).relu()
        for conv in self.convs:
            x = conv(x, start, edge_index).relu()
        return self.last(x)


def jumping():
    return pyg.GraphSAGE(64, 16, 2, 10, norm="batch_norm", jk="cat")


class Links(nn.Module):
    """One logit per pair, from an MLP that a skip connection feeds."""

    def __init__(self):
        super().__init__()
        self.conv, self.skip, self.score = pyg.GCNConv(64, 16), nn.Linear(64, 16), pyg.MLP([16, 16, 1])

    def forward(self, x, edge_index, pairs):
        z = self.conv(x, edge_index) + self.skip(x)
        return self.score((z[pairs[0]] - z[pairs[1]]).abs()).squeeze()


def autoencoder():
    """`encode` and `decode`, which gives probabilities."""
    return pyg.GAE(pyg.GCN(64, 16, 1))


class Graph(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.conv, self.norm = pyg.GraphConv(features, 32), pyg.GraphNorm(32)
        self.head = nn.Linear(32, classes)

    def forward(self, x, edge_index, batch):
        h = self.norm(self.conv(x, edge_index), batch).relu()
        return self.head(pyg.global_max_pool(h, batch))
