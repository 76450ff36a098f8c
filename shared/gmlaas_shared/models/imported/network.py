"""An owner's module behind the interface of the built-in networks."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from gmlaas_shared.backbones.base import Tap, untapped
from gmlaas_shared.backbones.network import Network, Spec, or_one_graph, required
from gmlaas_shared.errors import BadModel, Unsupported
from gmlaas_shared.models.imported.code import Code
from gmlaas_shared.models.imported.recipe import Recipe, as_logits

_one_at_a_time = threading.RLock()  # a forward pass may keep its values on `self`


class ModelFailure(BadModel):
    """The owner's code failed on an input. The message is for the owner, not for clients."""


class ImportedNetwork(Network):
    """No call leaves anything for the next: the module gets copies of its inputs, and the attributes that it
    sets are put back afterwards.
    """

    shares_batches = False  # GraphNorm and its kind leak across graphs

    def __init__(self, spec: Spec, recipe: Recipe, code: Code, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.spec, self.recipe, self.code, self.module = spec, recipe, code, module
        self.units = None

    @property
    def widths(self) -> list[int]:
        return self.recipe.widths

    @property
    def reads_out(self) -> bool:
        return self.spec.task == "node" or self.recipe.pairs == "decode"

    def twin(self, dropout: float) -> "ImportedNetwork":
        return ImportedNetwork(self.spec, self.recipe, self.code, copy.deepcopy(self.module))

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
        logits = self._logits(self.scores(x, edge_index, batch, pairs, tap))
        return logits if targets is None else logits.index_select(0, targets)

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
            return self.forward(x, edge_index, tap=tap)
        if self.reads_out:
            return self._call("encode", self._features(x), edge_index, tap=tap)
        require_layers(self)
        seen: list[Tensor] = []

        def keep(depth: int, h: Tensor) -> Tensor:
            seen[:] = [(h := (tap or untapped)(depth, h)).clone()]
            return h

        self.scores(x, edge_index, batch, edge_index.new_zeros(2, 1), keep)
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
            return self._logits(self._decode(h, pairs))
        return h if targets is None else h.index_select(0, targets)

    def scores(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        pairs: Tensor | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        """The module's own output, with one row per node, pair or graph."""
        if self.recipe.pairs == "decode":
            return self._decode(self.embed(x, edge_index, tap=tap), pairs)
        rows, extra = len(x), {}
        if self.recipe.pairs:
            rows, extra = required(pairs).shape[1], {str(self.recipe.pairs): required(pairs)}
        elif self.spec.task == "graph":
            batch = or_one_graph(batch, x)
            rows, extra = int(batch[-1]) + 1, {"batch": batch}
        return self._rows(self._call("__call__", self._features(x), edge_index, tap=tap, **extra), rows)

    @contextmanager
    def watching(self, hook: Callable[[Any], Any]) -> Iterator[None]:
        """`hook` sees the output of each message-passing layer, and may return another."""
        with ExitStack() as stack:
            for layer in dict.fromkeys(_layers(self)):
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: hook(output)))
            yield

    def _features(self, x: Tensor) -> Tensor:
        if self.recipe.floor is None:
            return x
        x = x - self.recipe.floor
        return x / x.sum(1, keepdim=True).clamp(min=1)

    def _decode(self, h: Tensor, pairs: Tensor | None) -> Tensor:
        return self._rows(self._call("decode", h, required(pairs), tap=None), required(pairs).shape[1])

    def _call(self, method: str, *inputs: Tensor, tap: Tap | None, **named: Tensor) -> Tensor:
        shapes, depths = [(len(inputs[0]), width) for width in self.widths], itertools.count()

        def tapped(h: Any) -> Any:
            fits = (depth := next(depths)) < len(shapes) and getattr(h, "shape", None) == shapes[depth]
            return tap(depth, h) if tap and fits else h

        with _one_at_a_time, ExitStack() as stack:
            stack.enter_context(_forgetting(self.module))
            if tap:
                stack.enter_context(self.watching(tapped))
            try:
                copies = {name: tensor.clone() for name, tensor in named.items()}
                output = getattr(self.module, method)(*(tensor.clone() for tensor in inputs), **copies)
            except (Exception, SystemExit) as error:
                raise self._failure(f"raised {self.code.describe(error)}") from error
        if not isinstance(output, Tensor) or not output.is_floating_point():
            kind = f"tensor of {output.dtype}" if isinstance(output, Tensor) else type(output).__name__
            raise self._failure(f"returned a {kind}, not one tensor of scores")
        return output

    def _rows(self, scores: Tensor, rows: int) -> Tensor:
        if scores.ndim < 2 and rows in (1, scores.numel()):  # `squeeze` drops a single row or column
            scores = scores.reshape(rows, -1)
        if scores.ndim != 2 or len(scores) != rows:
            items = {"node": "nodes", "link": "pairs", "graph": "graphs"}[self.spec.task]
            raise self._failure(f"returned shape {list(scores.shape)} for {rows} {items}")
        return scores.float()

    def _logits(self, scores: Tensor) -> Tensor:
        logits = as_logits(scores, self.recipe.returns)
        if logits.shape[1] != self.spec.classes:
            raise self._failure(f"scored {logits.shape[1]} of {self.spec.classes} classes")
        if not logits.isfinite().all():
            raise self._failure("returned NaN or infinity")
        return logits

    def _failure(self, cause: str) -> ModelFailure:
        return ModelFailure(f"{self.recipe.factory} {cause}")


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


@contextmanager
def _forgetting(module: nn.Module) -> Iterator[None]:
    saved = [(vars(layer), vars(layer).copy()) for layer in module.modules()]
    try:
        yield
    finally:
        for attributes, before in saved:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)
