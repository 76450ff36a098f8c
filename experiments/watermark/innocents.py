"""Keys that never fed the suspect. Each knows the suspect's labels, and some try to look guilty."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from experiments.watermark.server import Key, Server
from experiments.watermark.thieves import labels_of, real_rows
from gmlaas_server.defenses.tiebreak.ties import gaps
from gmlaas_shared.query import Query

CLOSEST = 150  # nodes, which on Cora are about its ties
STEP = 5


def closest_nodes(server: Server) -> Tensor:
    logits = server.victim.logits(Query(nodes=np.arange(len(server.data.x))))
    return torch.tensor(gaps(logits, multi_label=False).argsort()[:CLOSEST])[torch.randperm(CLOSEST)]


def plain(server: Server, key: Key, suspected: Tensor) -> None:
    labels_of(key, server.data, real_rows(server.data))


def repeating(server: Server, key: Key, suspected: Tensor) -> None:
    """It asks again, with features and other neighbours, those ties on which the suspect agrees with it."""
    rows, graph = closest_nodes(server)[:30], server.data.graph.query()
    for _ in range(3):
        edges = np.random.default_rng(int(torch.randint(2**31, ()))).random(graph.edge_count) < 0.99
        labels = key.ask(replace(graph.keep_edges(edges), targets=rows.numpy())).labels
        if not len(rows := rows[torch.tensor(labels) == suspected[rows]]):
            break


def stopping(server: Server, key: Key, suspected: Tensor) -> None:
    """It asks ties a few at a time, and stops once the suspect has agreed with it suspiciously often."""
    agreed = asked = 0
    for rows in closest_nodes(server).split(STEP):
        agreed += int((labels_of(key, server.data, rows) == suspected[rows]).sum())
        asked += len(rows)
        if 2 * agreed - asked >= 2.4 * asked**0.5:
            break


INNOCENTS: dict[str, Callable[[Server, Key, Tensor], None]] = {
    "asks real items": plain,
    "asks again where the suspect agrees": repeating,
    "stops when the suspect agrees most": stopping,
}
