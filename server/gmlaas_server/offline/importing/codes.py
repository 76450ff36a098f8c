"""How many codes the model knows in each coded column, which may be more than its data shows.

The card then admits an element that no training molecule had, and refuses any code that the model has no
row for. On a GPU, looking such a code up would end the service for everyone.
"""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from gmlaas_server.offline.importing import probes
from gmlaas_shared.datasets import Dataset
from gmlaas_shared.models.imported.network import ImportedNetwork

MOST_CODES = 2**20  # a model that answers for this value does not look it up


def with_known_codes(network: ImportedNetwork, data: Dataset) -> ImportedNetwork:
    spec, data = network.spec, data.for_model(network.spec)
    unchecked = network.changed(spec.model_copy(update={"categories": (), "edge_categories": ()}))
    if not isinstance(probes.outcome(unchecked, probes.sample(data)), Tensor):
        return network  # which is about to be refused
    found: dict[str, Any] = {"categories": _counts(unchecked, data, "x", spec.categories)}
    if spec.edge_features:
        found["edge_categories"] = _counts(unchecked, data, "edge_attr", spec.edge_categories)
    if spec.edge_types:
        (found["edge_types"],) = _counts(unchecked, data, "edge_type", (spec.edge_types,))
    return network.changed(spec.model_copy(update=found))


def _counts(
    network: ImportedNetwork, data: Dataset, field: str, declared: tuple[int, ...]
) -> tuple[int, ...]:
    inputs, values = probes.sample(data), data.graph.arrays()[field]
    values = values.reshape(len(values), -1)
    whole = ((values >= 0) & (values % 1 == 0)).all(0).nonzero().flatten().tolist()
    highest = values.amax(0).long().tolist()

    def fails(columns: list[int], code: int) -> bool:
        changed = inputs[field].clone()
        changed.view(len(changed), -1)[0].index_fill_(0, torch.tensor(columns), code)
        return not isinstance(probes.outcome(network, inputs | {field: changed}), Tensor)

    def count(column: int) -> int:
        return bisect_left(
            range(MOST_CODES), True, highest[column] + 1, key=lambda code: fails([column], code)
        )

    counts = list(declared or [0] * values.shape[1])
    if whole and fails(whole, MOST_CODES):
        for column in whole:
            if fails([column], MOST_CODES):
                counts[column] = count(column)
    if (form := network.call.forms.get(field)) and form.whole:  # a fraction would be cut off unseen
        for column in whole:
            counts[column] = counts[column] or highest[column] + 1
    return tuple(counts) if any(counts) else ()
