"""Trying a model on small graphs, as clients will, before any client does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import permutations, takewhile
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from gmlaas_shared.datasets import Dataset
from gmlaas_shared.errors import BadModel
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.imported.network import ImportedNetwork, ModelFailure

Inputs = dict[str, Tensor]
SIZES = (17, 11, 19)


def sample(data: Dataset, sizes: Sequence[int] = SIZES, *, degree: int = 2, seed: int = 0) -> Inputs:
    """Random graphs of these sizes, with real features on their nodes and edges."""
    generator, counts = torch.Generator().manual_seed(seed), torch.tensor(sizes)
    batch = torch.repeat_interleave(counts)
    source = torch.arange(len(batch)).repeat(degree)
    start, size = (counts.cumsum(0) - counts)[batch[source]], counts[batch[source]]
    steps = 1 + (torch.rand(len(source), generator=generator) * (size - 1)).long()
    edges = torch.stack([source, start + (source - start + steps) % size])
    inputs = {
        "x": data.x[torch.randint(len(data.x), (len(batch),), generator=generator)],
        "edge_index": torch.cat([edges, edges.flip(0)], dim=1),
        "pairs": torch.randint(len(batch), (2, -(-len(batch) // 2)), generator=generator),
        "batch": batch,
    }
    for name, field in data.graph.edge_fields().items():
        drawn = field[torch.randint(len(field), (len(source),), generator=generator)]
        inputs[name] = torch.cat([drawn, drawn])
    return {name: inputs[name] for name in data.graph.arrays()}


def require_stateless(fresh: Callable[[], ImportedNetwork], data: Dataset) -> None:
    """Two new copies get the same requests in opposite orders, and must give the same answers."""
    # The first two have equal shapes, for a cache that is keyed by those. Made-up ones may saturate.
    requests = [sample(data), sample(data, seed=1), sample(data, (13, 9), seed=2), _real(data)]
    first, second = fresh(), fresh()
    name, before, generator = first.recipe.factory, _state(first), torch.get_rng_state()
    answers = [outcome(first, request) for request in requests]
    if not torch.equal(generator, torch.get_rng_state()):
        raise BadModel(
            f"{name} draws random numbers in eval mode, so a retry would get another answer; "
            "does F.dropout lack training=self.training?"
        )
    others = [outcome(second, request) for request in reversed(requests)][::-1]
    after = _state(first)
    changed = [key for key, value in after.items() if not _equal(before.get(key), value)]
    learning = any(isinstance(after[key], Tensor) for key in changed)
    if learning or not all(map(_alike, answers, others)):
        cause = f"a call changes {changed[0]}" if changed else "does it use a global, or random numbers?"
        raise BadModel(f"{name} lets one request affect the answer to the next: {cause}")
    for answer in answers:
        if isinstance(answer, ModelFailure):
            raise BadModel(f"the model answers on its own graph but not on a client's: {answer}")


def answer_alike(network: ImportedNetwork, other: ImportedNetwork, data: Dataset) -> bool:
    for inputs in (sample(data), _real(data)):
        if not _alike(outcome(network, inputs), outcome(other, inputs)):
            return False
    return True


def keeps_apart(network: ImportedNetwork, data: Dataset) -> bool:
    """Whether requests get the same answers in one pass as alone, even beside very different ones."""
    usual, small = Graph(**sample(data)), Graph(**sample(data, (5,), degree=1, seed=1))
    real = data.graph.neighbourhood(int(data.test[0]), 2, max_nodes=64)
    large = Graph(**sample(data, (40, 3), degree=6, seed=2))
    extremes = [replace(large, x=large.x * factor) for factor in (0, -3, 50)]
    graphs = [graph for graph in (usual, small, real, *extremes) if _answers(network, graph)]
    alone = [outcome(network, graph.arrays()) for graph in graphs]
    for first, second in permutations(range(len(graphs)), 2):
        both = outcome(network, Graph.join([graphs[first], graphs[second]]).arrays())
        if not isinstance(both, Tensor):
            return False
        parts = both.split([graphs[first].rows, graphs[second].rows])
        if not all(map(_rounded_alike, parts, (alone[first], alone[second]))):
            return False
    return len(graphs) > 2


def measure_layers(network: ImportedNetwork, data: Dataset) -> tuple[list[int], int]:
    """The widths of the message-passing layers up to any pooling, and how many hops messages travel."""
    outputs: list[Any] = []
    hops: list[None] = []
    inputs = sample(data)
    with network.watching(outputs.append), ExitStack() as stack:
        for layer in network.modules():
            if isinstance(layer, MessagePassing):
                stack.enter_context(layer.register_propagate_forward_hook(lambda *_: hops.append(None)))
        network.scores(**inputs, tap=None)
    by_node = takewhile(lambda h: isinstance(h, Tensor) and h.shape[:-1] == (len(inputs["x"]),), outputs)
    return [h.shape[1] for h in by_node], len(hops)


def weaknesses(network: ImportedNetwork, data: Dataset) -> Iterator[str]:
    """What is odd about the model, but no reason to refuse it."""
    for what, inputs in {
        "a single node": sample(data, [1], degree=0),
        "a graph without edges": sample(data, degree=0),
    }.items():
        try:
            network(**inputs)
        except ModelFailure as failure:
            yield f"{what} will get a 422, which stops most attacks: {failure}"
    scores, x = network.scores(**(real := _real(data)), tap=None), real["x"].roll(1, 0)
    if not torch.equal(x, real["x"]) and torch.equal(scores, network.scores(**real | {"x": x}, tap=None)):
        yield "the model's answers do not depend on x"
    if data.task == "graph" and not _alike(scores[:1], outcome(network, _real(data, 1))):
        yield "a graph's answer depends on the other graphs in its request; does a layer lack batch=?"


def _real(data: Dataset, graphs: int = 32) -> Inputs:
    return data.select(data.test[:graphs]).graph.arrays()


def outcome(network: ImportedNetwork, inputs: Inputs) -> Tensor | ModelFailure:
    try:
        return network.scores(**inputs, tap=None).clone()
    except ModelFailure as failure:
        return failure


def _answers(network: ImportedNetwork, graph: Graph) -> bool:
    scores = outcome(network, graph.arrays())
    return isinstance(scores, Tensor) and not scores.isnan().any()


def _rounded_alike(scores: Tensor, others: Any) -> bool:
    """Equal but for float32's rounding, whatever their units."""
    scale = float(others.nan_to_num(neginf=0).abs().max())
    return torch.allclose(scores, others, rtol=0, atol=2e-5 * scale)


def _state(network: ImportedNetwork) -> dict[str, Tensor | int]:
    """Every tensor that the module holds, and the size of every container."""
    state: dict[str, Tensor | int] = {}
    for path, layer in network.module.named_modules(prefix="self"):
        held = {**vars(layer), **layer._parameters, **layer._buffers}
        for name, value in held.items():
            if isinstance(value, Tensor):
                state[f"{path}.{name}"] = value.to_dense().clone()
            elif isinstance(value, dict | list | set) and "hooks" not in name:
                state[f"{path}.{name}"] = len(value)
    return state


def _equal(a: Tensor | int | None, b: Tensor | int) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a.nan_to_num(), b.nan_to_num())
    return type(a) is type(b) and bool(a == b)


def _alike(a: Tensor | ModelFailure, b: Tensor | ModelFailure) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)
    return type(a) is type(b)
