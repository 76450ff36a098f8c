import textwrap
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tests.importing import zoo

import gmlaas
from gmlaas_shared.datasets import load_dataset

MODELS = {
    "Appnp": ("digits", "node", {}),
    "Gcnii": ("digits", "node", {}),
    "jumping": ("digits", "node", {}),
    "Links": ("digits", "link", {}),
    "autoencoder": ("digits", "link", {}),
    "Graph": ("digits:0,1,2", "graph", {"features": 17, "classes": 3}),
}
HEADER = """
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GCNConv(64, 10)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)

"""


@pytest.fixture(scope="session")
def owned(tmp_path_factory):
    """A model of the zoo as its owner has it after training, and its imported folder."""
    root = tmp_path_factory.mktemp("imported")

    @cache
    def get(name):
        dataset, task, arguments = MODELS[name]
        data = load_dataset(dataset, task)
        torch.manual_seed(0)
        model, batch = getattr(zoo, name)(**arguments), data.select(data.train)

        def call(x, edge_index, **rest):
            if name == "autoencoder":
                return model.decode(model.encode(x, edge_index), rest["pairs"], sigmoid=False)
            return model(x, edge_index, **rest)

        def logits(batch):
            scores = batch.logits(call)
            return torch.stack([0 * scores, scores], dim=1) if task == "link" else scores

        logits(batch)  # gives lazy layers their weights
        adam = torch.optim.Adam(model.parameters(), 0.03)
        for _ in range(20):
            adam.zero_grad()
            F.cross_entropy(logits(batch), batch.labels).backward()
            adam.step()
        torch.save(model.eval().state_dict(), weights := root / f"{name}.pt")
        source = {"weights": weights, "dataset": dataset, "task": task, "arguments": arguments}
        info = gmlaas.import_model(f"{zoo.__file__}:{name}", out=root / name, **source)
        return SimpleNamespace(model=model, logits=logits, data=data, folder=root / name, info=info, **source)

    return get


@pytest.fixture(scope="session")
def small(victim):
    """The data, and weights for `Base`: one GCN layer that compares with each class's mean."""
    data = load_dataset(victim)
    means = torch.stack([data.x[data.train][data.y[data.train] == label].mean(0) for label in range(10)])
    return data, {"conv.lin.weight": means, "conv.bias": -means.square().sum(1) / 2}


@pytest.fixture
def bring(victim, small, tmp_path, monkeypatch):
    """Write `model.py` in a new working folder, and import its `Net` into `out`."""
    monkeypatch.chdir(tmp_path)
    torch.save(small[1], "weights.pt")

    def run(source="Net = Base", factory="model:Net", **options):
        Path("model.py").write_text(HEADER + textwrap.dedent(source))
        return gmlaas.import_model(
            factory, **{"weights": "weights.pt", "dataset": victim, "out": "out"} | options
        )

    return run
