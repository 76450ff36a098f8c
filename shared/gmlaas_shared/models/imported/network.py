"""An owner's module behind the interface of the built-in networks."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gmlaas_shared.backbones.base import Tap, untapped
from gmlaas_shared.backbones.network import Network, Spec, fields_read, or_one_graph, required
from gmlaas_shared.errors import BadModel, Unsupported
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.models.imported.code import Code
from gmlaas_shared.models.imported.recipe import Recipe, as_logits, build
from gmlaas_shared.query import Query

Fields = dict[str, Tensor]


class ModelFailure(BadModel):
    """The owner's code failed on an input. The message is for the owner, not for clients."""


class ImportedNetwork(Network):
    """No call leaves anything for the next: the module gets copies of its inputs, and the attributes that it
    sets are put back afterwards.
    """

    shares_batches = False  # GraphNorm and its kind leak across graphs; see `Recipe.keeps_apart`

    def __init__(self, spec: Spec, recipe: Recipe, code: Code, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.spec, self.recipe, self.code, self.module = spec, recipe, code, module
        self.call, self.units = recipe.call or recipe.usual_call(spec.task), None
        # In lists, so that they are no part of this module's state.
        self._submodules = list(module.modules())
        self._spares: list[ImportedNetwork] = []

    @property
    def widths(self) -> list[int]:
        return self.recipe.widths

    @property
    def reads_out(self) -> bool:
        return self.spec.task == "node" or self.recipe.pairs == "decode"

    def twin(self, dropout: float) -> "ImportedNetwork":
        return ImportedNetwork(self.spec, self.recipe, self.code, copy.deepcopy(self.module))

    def changed(self, spec: Spec | None = None, **recipe: Any) -> "ImportedNetwork":
        """The same module, with another spec or with these fields of its recipe."""
        new = self.recipe.model_copy(update=recipe)
        return ImportedNetwork(spec or self.spec, new, self.code, self.module).train(self.training)

    def add_spare(self, device: torch.device) -> None:
        """So that two threads can call it at once. The spare has its own globals, and shares the weights."""
        if not self._spares:
            code = Code(self.code.folder, self.code.files)
            module = build(self.recipe, code).to(device)
            module.load_state_dict(self.module.state_dict(keep_vars=True), assign=True)
            self._spares.append(ImportedNetwork(self.spec, self.recipe, code, module).eval())

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        tap: Tap | None = None,
        targets: Tensor | None = None,
        **edge_fields: Tensor,
    ) -> Tensor:
        scores = self.scores(x, edge_index, batch, pairs, tap, **edge_fields)
        return self._logits(scores if targets is None else scores.index_select(0, targets))

    def embed(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        tap: Tap | None = None,
        **edge_fields: Tensor,
    ) -> Tensor:
        """What `readout` takes or, where the module keeps its readout to itself, its last layer's output."""
        if self.spec.task == "node":
            return self.forward(x, edge_index, None, None, tap, None, **edge_fields)
        if self.reads_out:
            return self._tensor(self._run("encode", self._fields(x, edge_index, edge_fields), tap))
        require_layers(self)
        seen: list[Tensor] = []

        def keep(depth: int, h: Tensor) -> Tensor:
            seen[:] = [(h := (tap or untapped)(depth, h)).clone()]
            return h

        self.scores(x, edge_index, batch, edge_index.new_zeros(2, 1), keep, **edge_fields)
        if not seen:
            raise self._failure("ran none of its layers")
        return seen[0]

    def readout(
        self,
        h: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        assert self.reads_out
        if self.spec.task == "link":
            return self._logits(self._rows(self._decode(h, pairs), required(pairs).shape[1]))
        return h if targets is None else h.index_select(0, targets)

    def scores(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        tap: Tap | None = None,
        **edge_fields: Tensor,
    ) -> Tensor:
        """The module's own scores, with one row per node, pair or graph."""
        rows = len(x)
        if self.spec.task == "link":
            rows = required(pairs).shape[1]
        elif self.spec.task == "graph":
            rows = 1 if batch is None else int(batch[-1]) + 1
        return self._rows(self.returned(x, edge_index, batch, pairs, tap, **edge_fields), rows)

    def returned(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        tap: Tap | None = None,
        **edge_fields: Tensor,
    ) -> Any:
        """All that the module returns."""
        if self.recipe.pairs == "decode":
            return self._decode(self.embed(x, edge_index, None, tap, **edge_fields), pairs)
        fields = self._fields(x, edge_index, edge_fields)
        if self.spec.task == "link":
            fields["pairs"] = required(pairs)
        elif self.spec.task == "graph":
            fields["batch"] = or_one_graph(batch, x)
        return self._run("__call__", fields, tap)

    @contextmanager
    def watching(self, hook: Callable[[Any], Any]) -> Iterator[None]:
        """`hook` sees the output of each message-passing layer, and may return another."""
        with ExitStack() as stack:
            for layer in dict.fromkeys(_layers(self)):
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: hook(output)))
            yield

    def _fields(self, x: Tensor, edge_index: Tensor, edge_fields: Fields) -> Fields:
        spec = self.spec
        if spec.edge_inputs and not edge_index.numel():
            edge_fields = inputs_of(Query(np.empty((0, 0))).completed(spec), x.device)
        fields = fields_read(spec, edge_fields)
        if spec.edge_categories:
            fields["edge_attr"] = _with_valid_codes(fields["edge_attr"], spec.edge_categories)
        if spec.categories:
            x = _with_valid_codes(x, spec.categories)
        if self.recipe.floor is not None:
            x = x - self.recipe.floor
            x = x / x.sum(1, keepdim=True).clamp(min=1)
        return {"x": x, "edge_index": edge_index, **fields}

    def _decode(self, h: Tensor, pairs: Tensor | None) -> Any:
        return self._run("decode", {"h": h, "pairs": required(pairs)}, None)

    def _run(self, method: str, fields: Fields, tap: Tap | None) -> Any:
        if not self.code.lock.acquire(blocking=not self._spares):
            return self._spares[0]._run(method, fields, tap)
        before = [vars(layer).copy() for layer in self._submodules]
        try:
            if method == "decode":
                positional, named = [field.clone() for field in fields.values()], dict[str, Any]()
            else:
                positional, named = self.call.arguments(fields)
            with self.watching(self._hook(tap, len(fields["x"]))) if tap else nullcontext():
                return getattr(self.module, method)(*positional, **named)
        except (Exception, SystemExit) as error:
            raise self._failure(f"raised {self.code.describe(error)}") from error
        finally:
            _put_back(self._submodules, before)
            self.code.lock.release()

    def _hook(self, tap: Tap, nodes: int) -> Callable[[Any], Any]:
        shapes, depths = [(nodes, width) for width in self.widths], itertools.count()

        def tapped(h: Any) -> Any:
            fits = (depth := next(depths)) < len(shapes) and getattr(h, "shape", None) == shapes[depth]
            return tap(depth, h) if fits else h

        return tapped

    def _tensor(self, output: Any) -> Tensor:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            kind = f"tensor of {output.dtype}" if isinstance(output, Tensor) else type(output).__name__
            raise self._failure(f"returned a {kind}, not one tensor of scores")
        return output

    def _rows(self, returned: Any, rows: int) -> Tensor:
        place = self.call.output
        scores = self._tensor(returned if place is None else parts_of(returned).get(place))
        if scores.ndim < 2 and rows in (1, scores.numel()):  # `squeeze` drops a single row or column
            scores = scores.reshape(rows, -1)
        if scores.ndim != 2 or len(scores) != rows:
            items = {"node": "nodes", "link": "pairs", "graph": "graphs"}[self.spec.task]
            raise self._failure(f"returned shape {list(scores.shape)} for {rows} {items}")
        return scores.float()

    def _logits(self, scores: Tensor) -> Tensor:
        logits = as_logits(scores, self.recipe.returns, self.spec.kind)
        if logits.shape[1] != self.spec.classes:
            raise self._failure(f"scored {logits.shape[1]} of {self.spec.classes} {self.spec.kind}")
        if not logits.isfinite().all():
            raise self._failure("returned NaN or infinity")
        return logits

    def _failure(self, cause: str) -> ModelFailure:
        return ModelFailure(f"{self.recipe.factory} {cause}")


def parts_of(returned: Any) -> dict[int | str, Any]:
    """Of a tuple, list or dict, by their places."""
    if isinstance(returned, tuple | list):
        return dict(enumerate(returned))
    return dict(returned) if isinstance(returned, Mapping) else {}


def require_layers(network: Network) -> None:
    if not network.widths:
        raise Unsupported(
            f"this defense works on a model's layers, but {network.spec.arch} calls no PyG message-passing "
            "layer that returns one row per node"
        )


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    from torch_geometric.nn import MessagePassing  # slow to import, and built-in models do without

    for child in module.children():
        yield from [child] if isinstance(child, MessagePassing) else _layers(child)


def _with_valid_codes(columns: Tensor, categories: Sequence[int]) -> Tensor:
    """As in the built-in networks, a value that is no code counts as the nearest. Defenses make such up."""
    last = columns.new_tensor(categories) - 1
    return columns.where(last < 0, columns.round().clamp(min=0).minimum(last))


def _put_back(layers: list[nn.Module], saved: list[dict[str, Any]]) -> None:
    for layer, before in zip(layers, saved, strict=True):
        attributes = vars(layer)
        attributes.update(before)
        if len(attributes) > len(before):
            for name in attributes.keys() - before.keys():
                del attributes[name]
