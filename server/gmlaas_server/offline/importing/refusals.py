"""Code that gmlaas cannot take, recognised so that the error can name the true cause."""

import ast
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from gmlaas_shared.errors import BadModel

HETEROGENEOUS = (
    "is a heterogeneous model, and gmlaas serves graphs with one type of node. Several types of edge are "
    "fine, as edge_type"
)
TEMPORAL = "is a temporal model, and gmlaas serves graphs without time: no request may change the next answer"
BY_NODE_ID = (
    "has weights for each node of its own graph in place of features, so it cannot answer on a client's "
    "graph, which every gmlaas model must"
)
PARAMETERS = {
    HETEROGENEOUS: {"metadata", "x_dict", "edge_index_dict", "h_dict", "hetero_data"},
    TEMPORAL: {"t", "last_update", "timestamps", "edge_time", "raw_msg_dim"},
}
LAYERS = {
    HETEROGENEOUS: {"HeteroConv", "HGTConv", "HANConv", "HeteroDictLinear", "to_hetero"},
    TEMPORAL: {"TGNMemory", "TimeEncoder", "TemporalEncoding"},
    BY_NODE_ID: {"LINKX", "LightGCN", "Node2Vec", "MetaPath2Vec"},
}
# Calls by which a file reads the command line, trains, or overwrites weights.
SCRIPT_CALLS = (
    ".parse_args",
    ".parse_known_args",
    ".backward",
    ".torch.save",
    ".safetensors.torch.save_file",
    ".trainer.fit",
)


def refuse_by_signature(factory: Any, name: str) -> None:
    """Before the data is read, as that of such a model would be refused first, and less clearly."""
    needed = {*required_parameters(factory), *required_parameters(getattr(factory, "forward", None))}
    for cause, parameters in PARAMETERS.items():
        if needed & parameters:
            raise BadModel(f"{name} {cause}")


@contextmanager
def explained_by_layers(module: nn.Module, name: str) -> Iterator[None]:
    """Only a failure is blamed on such layers: a model may have them behind an ordinary `forward`."""
    try:
        yield
    except BadModel as failure:
        used = {kind.__name__ for layer in module.modules() for kind in type(layer).__mro__}
        if any(re.search(r"\w__\w+__\w", path) for path, _ in module.named_modules()):
            used.add("to_hetero")  # which names its layers as in user__rates__film
        for cause, layers in LAYERS.items():
            if used & layers:
                raise BadModel(f"{name} {cause} ({failure})") from failure
        raise


def required_parameters(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in named if each.default is each.empty]


def refuse_script(file: str, source: bytes) -> None:
    """Before it runs: a training script would read gmlaas's arguments, train, and overwrite the weights."""
    tree = ast.parse(source, file)
    functions = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef)}
    imported = _imported_names(tree)

    def trains(call: ast.Call, seen: frozenset[str]) -> bool:
        name = ast.unparse(call.func)
        if name in functions:
            inner = _calls(functions[name]) if name not in seen else ()
            return any(trains(each, seen | {name}) for each in inner)
        has_own_arguments = "parse_" in name and bool(call.args or call.keywords)
        first, dot, rest = name.partition(".")
        in_full = f".{imported.get(first, first)}{dot}{rest}"
        return name == "train" or (in_full.endswith(SCRIPT_CALLS) and not has_own_arguments)

    for call in _calls(tree):
        if trains(call, frozenset()):
            raise BadModel(
                f"{file} is a script: importing it would run {ast.unparse(call.func)}() "
                f"on line {call.lineno}. "
                'Put the lines that read arguments, load data and train under `if __name__ == "__main__":`. '
                "If the class uses their variables, make those its arguments, and give them with --set"
            )


def _imported_names(tree: ast.Module) -> dict[str, str]:
    """In full, so that `th.save` and `save` are known as `torch.save`."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {each.asname or each.name: module + each.name for each in node.names}
    return names


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    """Those that running this module or function makes, but for those under a main guard."""
    for child in ast.iter_child_nodes(node):
        is_guarded = isinstance(child, ast.If) and "__main__" in ast.unparse(child.test)
        if not is_guarded and not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _calls(child)
            if isinstance(child, ast.Call):
                yield child
