"""How a graph becomes the arguments of an owner's `forward`."""

import ast
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor

from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph

Values = dict[str, Any]


class Form(BaseModel, frozen=True):
    """The type and shape in which a model takes a field."""

    whole: bool  # int64, or else float32
    flat: bool  # [entries], or else [entries, columns]

    def of(self, field: Tensor) -> Tensor:
        field = field.long() if self.whole else field.float()
        if self.flat:
            return field.flatten()
        return field[:, None] if field.ndim == 1 else field


class Call(BaseModel, frozen=True):
    """Each argument names its source: a field of the graph, one that a transform adds, `ptr`, `num_graphs`,
    or `data`, which is a PyG `Data` of them all. A source that the graph lacks gives None.
    """

    positional: tuple[str, ...] = ("x", "edge_index")
    keywords: dict[str, str] = {}
    attributes: dict[str, str] = {}  # further names under which `data` holds fields
    forms: dict[str, Form] = {}  # of the fields that are not taken as gmlaas holds them
    transforms: tuple[str, ...] = ()
    output: int | str | None = None  # where the scores are in a returned tuple or dict

    def arguments(self, fields: dict[str, Tensor]) -> tuple[list[Any], Values]:
        values, sources = self.values(fields), (*self.positional, *self.keywords.values())
        if "batch" in fields and any(name in sources for name in ("ptr", "num_graphs", "data")):
            sizes = fields["batch"].bincount()
            values |= {"ptr": F.pad(sizes.cumsum(0), (1, 0)), "num_graphs": len(sizes)}
        elif "batch" in sources:
            values.setdefault("batch", fields["edge_index"].new_zeros(len(fields["x"])))
        if "data" in sources:
            values["data"] = _data(values | {name: values.get(own) for name, own in self.attributes.items()})
        named = {name: values.get(source) for name, source in self.keywords.items()}
        return [values.get(source) for source in self.positional], named

    def text(self, encodes: bool) -> str:
        """For the owner to check."""
        listed = ", ".join([*self.positional, *(f"{name}={own}" for name, own in self.keywords.items())])
        text = f"model.decode(model.encode({listed}), pairs)" if encodes else f"model({listed})"
        return text if self.output is None else f"{text}[{self.output!r}]"

    def values(self, fields: dict[str, Tensor]) -> Values:
        """Copies, which the model may change."""
        values = {name: field.clone() for name, field in fields.items()}
        for name in self.forms.keys() & values.keys():
            values[name] = self.forms[name].of(values[name])
        return _transformed(values, self.transforms) if self.transforms else values


@cache
def transform(text: str) -> Any:
    """One of PyG's, from its name and any literal arguments: `GCNNorm` or `ToDense(150)`."""
    from torch_geometric import transforms  # slow to import, and built-in models do without

    try:
        match ast.parse(text if "(" in text else f"{text}()", mode="eval").body:
            case ast.Call(ast.Name(name), given, named) if name in transforms.__all__:
                keywords = {str(each.arg): ast.literal_eval(each.value) for each in named}
                return getattr(transforms, name)(*map(ast.literal_eval, given), **keywords)
    except (SyntaxError, ValueError, TypeError) as error:
        raise BadSetting(f"cannot build the transform {text}: {error}") from None
    raise BadSetting(f"{text} is not one of torch_geometric.transforms, such as GCNNorm or 'ToDense(150)'")


def _transformed(fields: dict[str, Tensor], names: Sequence[str]) -> Values:
    """Graph by graph, as a dataset applies them, and then joined as PyG's loaders do."""
    from torch_geometric.data import Batch

    def apply(graph: dict[str, Tensor]) -> Any:
        data = _data({name: field for name, field in graph.items() if name not in ("batch", "pairs")})
        for name in names:
            data = transform(name)(data)
        return data

    if "batch" not in fields:
        return dict(apply(fields).to_dict(), pairs=fields.get("pairs"))
    whole = Graph(**fields)
    graphs = [apply(whole.take(np.array([row])).arrays()) for row in range(whole.rows)]
    if "adj" in graphs[0]:
        dense = [name for name, value in graphs[0] if isinstance(value, Tensor)]
        return {name: torch.stack([graph[name] for graph in graphs]) for name in dense}
    return dict(Batch.from_data_list(graphs).to_dict())


def _data(values: Values) -> Any:
    from torch_geometric.data import Data

    return Data(**values, edge_label_index=values["pairs"]) if "pairs" in values else Data(**values)
