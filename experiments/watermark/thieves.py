"""Ways to make a copy. Each takes the server, and returns the surrogate and the keys that it used."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from experiments.watermark.server import Key, Server
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.query import Query

NODES, GRAPHS = 500, 1000
NODE_EPOCHS, GRAPH_EPOCHS, BATCH = 200, 100, 64
VOTES, JITTER = 5, 0.01  # the deviation of a factor on each feature
FLOOD = 10  # junk rows for each real one


class Copy(NamedTuple):
    surrogate: Network
    keys: list[Key]


Thief = Callable[[Server], Copy]


def attacking(method: str, budget: int, server: Server) -> Copy:
    attack, key = build_attack(method, {}), server.new_key()
    (last,) = deque(attack.run(key, budget, pool_for(server.folder, attack)), maxlen=1)
    return Copy(last.model, [key])


def fit(data: Dataset, arch: str, rows: Tensor, labels: Tensor) -> Network:
    """As an ordinary user of PyG would: Adam for a fixed number of epochs."""
    sizes = {"features": data.x.shape[1], "classes": data.classes}
    model = Network(Spec(task=data.task, arch=arch, kind=data.kind, **sizes, **data.schema.schema_fields()))
    model.train()
    if data.task == "graph":
        optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, GRAPH_EPOCHS)
        for _ in range(GRAPH_EPOCHS):
            for batch in torch.randperm(len(rows)).split(BATCH):
                optimizer.zero_grad()
                model.loss(data.graph.take(rows[batch]).logits(model), labels[batch]).backward()
                optimizer.step()
            schedule.step()
        return model.eval()
    graph, optimizer = data.sparse().graph, torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(NODE_EPOCHS):
        optimizer.zero_grad()
        model.loss(graph.logits(model)[rows], labels).backward()
        optimizer.step()
    return model.eval()


def real_rows(data: Dataset) -> Tensor:
    rows = data.rows_except(data.test)
    return rows[torch.randperm(len(rows))[: GRAPHS if data.task == "graph" else NODES]]


def query_of_rows(data: Dataset, rows: Tensor) -> Query:
    if data.task == "graph":
        return data.graph.take(rows).query()
    return Query(nodes=rows.numpy()) if data.pairs is None else Query(pairs=data.pairs[:, rows].numpy())


def labels_of(key: Key, data: Dataset, rows: Tensor) -> Tensor:
    return torch.cat([torch.tensor(key.ask(query_of_rows(data, part)).labels) for part in rows.split(250)])


def own_model(arch: str, server: Server) -> Copy:
    key, rows = server.new_key(), real_rows(server.data)
    return Copy(fit(server.data, arch, rows, labels_of(key, server.data, rows)), [key])


def distilling(server: Server) -> Copy:
    """A second model learns the first one's labels on all of the thief's nodes."""
    first, data = own_model("gcn", server), server.data
    rows = data.rows_except(data.test)
    with torch.no_grad():
        labels = data.graph.logits(first.surrogate).argmax(1)[rows]
    return Copy(fit(data, "gcn", rows, labels), first.keys)


def spreading(server: Server) -> Copy:
    keys, rows = [server.new_key() for _ in range(20)], real_rows(server.data)
    parts = zip(keys, rows.tensor_split(len(keys)), strict=True)
    labels = torch.cat([labels_of(key, server.data, part) for key, part in parts])
    return Copy(fit(server.data, "gcn", rows, labels), keys)


def with_features(data: Dataset, rows: Tensor) -> Query:
    return replace(data.graph.query(), targets=rows.numpy())


def voting(server: Server) -> Copy:
    key, rows, x = server.new_key(), real_rows(server.data), server.data.x
    query = with_features(server.data, rows)
    copies = (replace(query, x=(x * (1 + JITTER * torch.randn_like(x))).numpy()) for _ in range(VOTES))
    votes = torch.tensor(np.stack([key.ask(copy).labels for copy in copies]))
    return Copy(fit(server.data, "gcn", rows, votes.mode(0).values), [key])


def asking_twice(server: Server) -> Copy:
    """With two keys, since one key always gets the same answer."""
    keys, rows = [server.new_key(), server.new_key()], real_rows(server.data)
    first, second = (labels_of(key, server.data, rows) for key in keys)
    return Copy(fit(server.data, "gcn", rows[first == second], first[first == second]), keys)


def dropping_ties(server: Server) -> Copy:
    """The tenth of the answers whose two best probabilities are closest."""
    key, rows = server.new_key(), real_rows(server.data)
    best = torch.tensor(key.ask(query_of_rows(server.data, rows)).probs).topk(2)
    clear = (best.values[:, 0] / best.values[:, 1]).argsort()[len(rows) // 10 :]
    return Copy(fit(server.data, "gcn", rows[clear], best.indices[clear, 0]), [key])


def junk(data: Dataset, count: int) -> Query:
    """Dense noise, which fills the store fastest, and so faint that many rows are ties."""
    return Query((0.1 * data.x.max() * torch.randn(count, data.x.shape[1])).numpy())


def flooding(server: Server, *, by_id: bool) -> Copy:
    key, rows, data = server.new_key(), real_rows(server.data), server.data
    for _ in range(FLOOD):
        key.ask(junk(data, len(rows)))
    labels = key.ask(query_of_rows(data, rows) if by_id else with_features(data, rows)).labels
    return Copy(fit(data, "gcn", rows, torch.tensor(labels)), [key])


def padding(server: Server) -> Copy:
    """It pays for its targets only, and sends as many junk nodes again as the graph has."""
    key, rows, data = server.new_key(), real_rows(server.data), server.data
    padded = replace(Query.join([data.graph.query(), junk(data, len(data.x))]), targets=rows.numpy())
    return Copy(fit(data, "gcn", rows, torch.tensor(key.ask(padded).labels)), [key])


THIEVES: dict[str, Thief] = {
    "`active`": partial(attacking, "active", 200),
    "own GCN": partial(own_model, "gcn"),
    "own GAT": partial(own_model, "gat"),
    "own GraphSAGE": partial(own_model, "sage"),
    "own GIN": partial(own_model, "gin"),
    "`boundary`": partial(attacking, "boundary", 2000),
    "`trident`": partial(attacking, "trident", 10_000),
    "distils the copy again": distilling,
    "spreads over 20 keys": spreading,
    "votes, with 1% jitter": voting,
    "asks with two keys, drops what differs": asking_twice,
    "drops the ties that probabilities show": dropping_ties,
    "floods, asks by id": partial(flooding, by_id=True),
    "floods, asks with features": partial(flooding, by_id=False),
    "pads its targets with junk": padding,
}
