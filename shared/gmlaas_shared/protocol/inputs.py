"""Which input of somebody else's model takes each field of a query, and in what form."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from gmlaas_shared.errors import BadSetting, TooLarge
from gmlaas_shared.graphs.base import FIELDS
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.codec import Tensor

# The fields that another server's model can take, in the order of PyG's arguments, with their usual names.
NAMES = {
    "x": {"x", "features", "node_features", "node_feat", "feat"},
    "edge_index": {"edge_index", "edges"},
    "batch": {"batch", "batch_index", "graph_index", "graph_ids"},
    "pairs": {"pairs", "edge_label_index"},
    "edge_attr": {"edge_attr", "edge_features", "edge_feat"},
    "edge_weight": {"edge_weight", "edge_weights"},
    "edge_type": {"edge_type", "edge_types"},
}
POSITION = re.compile(r"(?:__|:)(\d+)$")  # which Triton and TensorFlow append, as in `x__0`


class Input(BaseModel, frozen=True):
    """As a model's metadata lists it. In a shape, -1 is any size."""

    name: str
    datatype: str = "FP32"
    shape: tuple[int, ...] = ()

    @property
    def width(self) -> int | None:
        """Of a table of features, if the shape gives it."""
        return self.shape[-1] if len(self.shape) > 1 and self.shape[-1] > 0 else None

    def fitted(self, field: str, array: Tensor) -> Tensor:
        """The field in this input's type and layout."""
        if array.dtype != (dtype := codec.DTYPES[self.datatype]):
            largest = np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max
            if array.size and (array.max() > largest or array.min() < -largest * (dtype.kind != "u")):
                raise TooLarge(f"{field} holds a number that does not fit the model's {self.datatype}")
            array = (array if dtype.kind == "f" else array.round()).astype(dtype)
        if FIELDS[field].paired and self.shape[-2:] == (-1, 2):
            array = array.T
        if len(self.shape) > array.ndim:  # a column, or a batch of one as Triton's batching models take
            array = array[:, None] if array.ndim == 1 and self.shape[-1] == 1 else array[None]
        return array


def plain_name(name: str) -> str:
    return POSITION.sub("", name.lower())


def own_inputs(fields: Collection[str]) -> dict[str, Input]:
    """Under gmlaas's own names and types."""
    return {field: Input(name=field, datatype=FIELDS[field].datatype) for field in fields}


def match_inputs(
    listed: Sequence[Input], named: Mapping[str, str], likely: Collection[str]
) -> dict[str, Input]:
    """The input for each field: the one that the user `named`, else by name, else by shape and position.

    Only the `likely` fields are matched by shape, or sent if nothing is listed. A wrong match cannot pass
    unseen, since fields of one shape differ in length. A field that is named "" is not sent.
    """
    if unknown := named.keys() - NAMES.keys():
        raise BadSetting(f"--input cannot name {min(unknown)!r}; the fields are {', '.join(NAMES)}")
    if not listed:
        names = {field: named.get(field, field) for field in NAMES if field in likely or field in named}
        return {
            field: Input(name=name, datatype=FIELDS[field].datatype) for field, name in names.items() if name
        }
    free = {each.name: each for each in sorted(listed, key=_position) if each.datatype in codec.DTYPES}
    matched = {}
    for field, name in named.items():
        if name in free:
            matched[field] = free.pop(name)
        elif name:
            raise BadSetting(f"the model has no numeric input {name!r} for {field}, only {described(listed)}")
    unmatched = [field for field in NAMES if field not in named]
    for suits in (_is_called, lambda field, each: field in likely and _fits(field, each)):
        for each in list(free.values()):
            if field := next((field for field in unmatched if suits(field, each)), ""):
                matched[field] = free.pop(each.name)
                unmatched.remove(field)
    if "x" not in matched or ("edge_index" in unmatched and free):
        field = "edge_index" if "x" in matched else "x"
        raise BadSetting(f"give --input {field}=NAME: the model's inputs are {described(listed)}")
    # Metadata may be incomplete, and a model that got no edges would answer otherwise without a word.
    return own_inputs({"edge_index"}.intersection(unmatched)) | matched


def described(listed: Sequence[Input]) -> str:
    return ", ".join(f"{each.name} ({each.datatype} {list(each.shape)})" for each in listed)


def _position(each: Input) -> int:
    found = POSITION.search(each.name)
    return int(found[1][:9]) if found else 0


def _is_called(field: str, each: Input) -> bool:
    return plain_name(each.name) in NAMES[field]


def _fits(field: str, each: Input) -> bool:
    if plain_name(each.name) in FIELDS or -1 not in each.shape:  # such as `nodes`, or a setting
        return False
    whole, shape = each.datatype.endswith(("INT8", "INT16", "INT32", "INT64")), each.shape[-2:]
    paired = whole and shape in [(2, -1), (-1, 2), (-1, -1)]
    if field in ("x", "edge_attr"):
        return len(shape) == 2 and not paired and (shape[1] != 1 or not whole)
    if FIELDS[field].paired:
        return paired
    return shape in [(-1,), (-1, 1)] and whole == (field != "edge_weight")
