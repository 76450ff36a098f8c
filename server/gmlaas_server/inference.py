"""A model being served: checked queries in, logits out."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from gmlaas_server.coalesce import Coalescer
from gmlaas_shared.backbones import inputs_of
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.modelfile import load_model
from gmlaas_shared.query import Floats, Query

# A pass of this size takes about a millisecond. Up to it, queries share a pass on the event loop;
# past it batching gains nothing, and a thread keeps the loop free for other clients.
BATCH_SIZE = 512


class HostedModel:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._network = load_model(folder).to(device)
        self._device = device
        self._thread = ThreadPoolExecutor(1)
        self._batches = Coalescer(self._run_batches)
        self.spec = self._network.spec
        data = stored_dataset(folder).to(device)
        self.feature_range = data.feature_range
        # Ids on the hosted graph are answered from one pass made here.
        with torch.inference_mode():
            hosts = self.spec.task != "graph"
            self._hosted = self._network.encoder(data.x, data.edge_index) if hosts else torch.empty(0)
        self._hosted_array = self._hosted.cpu().numpy()
        self.hosted_nodes = len(self._hosted)

    async def logits(self, query: Query, *, alone: bool) -> Floats:
        """`alone` makes the result the same to the last bit every time; a shared pass may round otherwise."""
        if query.nodes is not None:
            logits: Floats = self._hosted_array[query.nodes]
            return logits
        if _size(query) > BATCH_SIZE:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._forward, query)
        if alone or query.x is None:
            return self._forward(query)
        return await self._batches.submit(query)

    async def _run_batches(self, queries: list[Query]) -> list[Floats]:
        results = []
        for group in _groups(queries):
            logits, start = self._forward(_merge(group)), 0
            for query in group:
                results.append(logits[start : (start := start + query.rows)])
        return results

    @torch.inference_mode()
    def _forward(self, query: Query) -> Floats:
        inputs = inputs_of(query, self._device)
        if query.x is None:
            logits = self._network.readout(self._hosted, pairs=inputs["pairs"])
        else:
            logits = self._network(**inputs)
        return logits.cpu().numpy()


def _size(query: Query) -> int:
    """Work, in nodes. An edge or a pair moves one hidden vector, a small part of a node's projection."""
    return (0 if query.x is None else len(query.x)) + (len(query.edges[0]) + query.rows) // 16


def _groups(queries: list[Query]) -> Iterator[list[Query]]:
    group: list[Query] = []
    total = 0
    for query in queries:
        if total + (size := _size(query)) > BATCH_SIZE:
            yield group
            group, total = [], 0
        group.append(query)
        total += size
    yield group


def _merge(queries: list[Query]) -> Query:
    """The disjoint union. No built-in backbone lets one component affect another."""
    if len(queries) == 1:
        return queries[0]
    xs, edges, pairs, batch = [], [], [], []
    nodes = graphs = 0
    for query in queries:
        assert query.x is not None
        xs.append(query.x)
        edges.append(query.edges + nodes)
        if query.pairs is not None:
            pairs.append(query.pairs + nodes)
        if query.batch is not None:
            batch.append(query.batch + graphs)
            graphs += query.rows
        nodes += len(query.x)
    return Query(
        x=np.concatenate(xs),
        edge_index=np.concatenate(edges, axis=1),
        pairs=np.concatenate(pairs, axis=1) if pairs else None,
        batch=np.concatenate(batch) if batch else None,
    )
