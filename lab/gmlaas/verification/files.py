"""For an API of another shape: a file of probes to ask it, and a file of its answers. Both are JSON Lines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel, StrictInt, ValidationError

from gmlaas.verification.suspects import Scores, on_graph
from gmlaas_server.defenses.tracing import hops_of
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.errors import BadData, one_line
from gmlaas_shared.query import Query
from gmlaas_shared.storage.folders import write_file

MAX_VALUES = 100_000  # features in the neighbourhood of a hosted item

Label = StrictInt | str | list[StrictInt | bool]


class Answered(BaseModel):
    id: str
    label: Label | None


def probe_id(query: Query) -> str:
    """It depends on the question alone, so it tells no key or coin, and holds however the store changes."""
    return query.digest()[:16]


def write_probes(path: Path, victim: Predictor, queries: Sequence[Query], *, neighbourhoods: bool) -> int:
    """Returns how many there are. With `neighbourhoods`, a hosted item comes as a graph and not by id."""
    data, lines = victim.data, {}
    hosted_graph = replace(data.graph, pairs=None).query()
    for query in queries:
        line: dict[str, Any] = {"id": probe_id(query)}
        if query.x is None and neighbourhoods:
            nodes = max(2, MAX_VALUES // data.x.shape[1])
            query = replace(
                on_graph(query, hosted_graph).neighbourhood(0, hops_of(victim), nodes), targets=None
            )
        elif query.x is None and data.ids:
            line["names"] = [data.ids[node] for ids in query.arrays().values() for node in ids.flat]
        line |= {name: np.ascontiguousarray(array) for name, array in query.arrays().items()}
        lines[line["id"]] = orjson.dumps(line, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
    write_file(path, b"".join(lines.values()), private=True)
    return len(lines)


class Answers:
    """A label is a number or a name, or for a multi-label model a list of 0 and 1."""

    def __init__(self, path: Path, victim: Predictor) -> None:
        spec, labels = victim.network.spec, _read_labels(path)
        if spec.kind == "labels":
            lists = [label for label in labels.values() if isinstance(label, list) and set(label) <= {0, 1}]
            if len(lists) < len(labels) or len({len(label) for label in lists}) != 1:
                raise BadData(
                    f"{path}: the victim is multi-label, so the labels must be equally long lists of 0 and 1"
                )
            self._scores = {name: 2 * np.array(label, np.float32) - 1 for name, label in labels.items()}
            return
        if any(isinstance(label, list) for label in labels.values()):
            raise BadData(f"{path}: a label must be one number or name, not a list")
        # A class that has the victim's name or number starts from that place.
        places = {str(number): number for number in range(spec.classes)}
        if {str(label) for label in labels.values()} <= set(victim.data.class_names) and any(
            isinstance(label, str) for label in labels.values()
        ):
            places = {name: number for number, name in enumerate(victim.data.class_names)}
        for label in labels.values():
            places.setdefault(str(label), len(places))
        numbers = np.arange(len(places))
        self._scores = {
            name: np.where(numbers == places[str(label)], np.float32(1), np.float32(-1))
            for name, label in labels.items()
        }

    def has(self, query: Query) -> bool:
        return probe_id(query) in self._scores

    def scores(self, queries: Sequence[Query]) -> Scores:
        return [self._scores.get(probe_id(query)) for query in queries]


def _read_labels(path: Path) -> dict[str, Label]:
    labels: dict[str, Label] = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            answered = Answered.model_validate_json(line)
        except ValidationError as error:
            raise BadData(
                f'{path}, line {number}: expected one like {{"id": "...", "label": 3}} ({one_line(error)})'
            ) from None
        if answered.label is not None and labels.setdefault(answered.id, answered.label) != answered.label:
            raise BadData(f"{path}, line {number}: an earlier line gives this probe another label")
    if not labels:
        raise BadData(f"{path} holds no answers")
    return labels
