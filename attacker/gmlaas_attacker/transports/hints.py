"""A card for a model whose server publishes none, from its metadata and what the user says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gmlaas_shared.card import Card, Limits, Task
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.outputs import DEFAULT_KIND
from gmlaas_shared.protocol.inputs import Input, described, match_inputs
from gmlaas_shared.protocol.interface import Metadata, model_name
from gmlaas_shared.protocol.outputs import Scores

# A server with no card states no limits, so requests stay modest.
PLAIN_LIMITS = Limits(max_rows=1000, max_nodes=1000, max_edges=100_000, max_body_bytes=4 * 2**20)
ROW_INPUTS: dict[Task, str] = {"link": "pairs", "graph": "batch"}


@dataclass(frozen=True)
class Hints:
    """What the user says about the model."""

    classes: int | None = None  # or labels or values, by `kind`
    feature_range: tuple[float, float] | None = None
    features: int | None = None
    output: str | None = None  # the name of the one that holds the labels or scores
    returns: Scores | None = None
    inputs: Mapping[str, str] | None = None  # the name of the one that takes each field
    task: Task | None = None
    kind: str = DEFAULT_KIND
    edge_features: int | None = None
    edge_range: tuple[float, float] | None = None  # by default that of the features
    edge_types: int | None = None

    def missing(self, model: str | None) -> list[str]:
        """The options that are needed whatever the metadata says."""
        needed = {"--model": model, "--classes": self.classes, "--feature-range": self.feature_range}
        return [option for option, value in needed.items() if value is None]


NO_HINTS = Hints()


def plain_card(model: str, metadata: Metadata, hints: Hints) -> tuple[Card, dict[str, Input]]:
    """The card, and the input that takes each field."""
    implied = {
        "x": True,
        "edge_index": True,
        "edge_attr": metadata.inputs or hints.edge_features,
        "edge_weight": metadata.inputs,
        "edge_type": hints.edge_types,
        "batch": hints.task == "graph" if hints.task else metadata.inputs,
        "pairs": hints.task == "link" if hints.task else metadata.inputs,
    }
    likely = [field for field in implied if implied[field]]
    inputs = match_inputs(metadata.inputs or [], hints.inputs or {}, likely)
    task = hints.task or next((task for task, field in ROW_INPUTS.items() if field in inputs), "node")
    if task == "link" and "pairs" not in inputs:
        raise BadSetting(f"give --input pairs=NAME: {model} takes {described(metadata.inputs or [])}")

    def size(field: str, given: int | None, option: str, *, is_width: bool = True) -> int:
        if field not in inputs:
            return 0
        if not (found := given or (is_width and inputs[field].width)):
            raise BadSetting(
                f"the metadata of {model} gives no size for input {inputs[field].name}, so give {option}"
            )
        return found

    types = {each.datatype[:2] for each in metadata.outputs or [] if hints.output in (None, each.name)}
    one_graph_at_a_time = task == "graph" and "batch" not in inputs
    fields: dict[str, Any] = {
        "name": model_name(model),
        "task": task,
        "kind": hints.kind,
        "features": size("x", hints.features, "--features"),
        "feature_range": hints.feature_range,
        "classes": hints.classes,
        "output": "probs" if types & {"FP", "BF"} else "labels",
        "edge_features": size("edge_attr", hints.edge_features, "--edge-features"),
        "edge_range": (hints.edge_range or hints.feature_range) if "edge_attr" in inputs else None,
        "edge_weights": "edge_weight" in inputs,
        "edge_types": size("edge_type", hints.edge_types, "--edge-types", is_width=False),
        "limits": PLAIN_LIMITS.model_copy(update={"max_rows": 1} if one_graph_at_a_time else {}),
    }
    return Card(**fields), inputs
