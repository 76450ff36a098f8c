"""How an owner's module is built, and how its output is read."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import Tensor, nn

from gmlaas_shared.card import Task
from gmlaas_shared.errors import BadModel
from gmlaas_shared.models.imported import Returns
from gmlaas_shared.models.imported.call import Call
from gmlaas_shared.models.imported.code import Code

LOWEST = -1e30  # stands for the logarithm of zero


class Recipe(BaseModel, frozen=True):
    factory: str  # package.module:name
    arguments: dict[str, Any]
    code: dict[str, str] = {}  # the checksum of each file in `code/`
    packages: dict[str, str] = {}  # the version of each installed one that it uses
    # A link model's keyword for the pairs, or `decode(encode(x, edge_index), pairs)`.
    pairs: Literal["pairs", "edge_label_index", "decode"] | None = None
    returns: Returns = "logits"
    floor: float | None = None  # if set, features are normalised as PyG's NormalizeFeatures does, from this
    widths: list[int] = []  # of the message-passing layers that a tap sees
    # Of `forward`, or of `encode`. The usual one is not stored, so that such a model keeps its identity.
    call: Call | None = Field(default=None, exclude_if=lambda call: call is None)
    keeps_apart: bool = False  # whether probes found that no graph in a pass affects another

    def usual_call(self, task: Task) -> Call:
        if self.pairs in ("pairs", "edge_label_index"):
            return Call(keywords={self.pairs: "pairs"})
        return Call(keywords={"batch": "batch"} if task == "graph" else {})


def load_factory(recipe: Recipe, code: Code) -> Any:
    try:
        factory = code.resolve(recipe.factory)
    except BadModel:
        raise
    except (Exception, SystemExit) as error:
        raise BadModel(f"cannot load {recipe.factory}: {code.describe(error)}") from error
    if isinstance(factory, nn.Module) or not callable(factory):
        raise BadModel(f"{recipe.factory} is no factory: name the class, or a function that builds it")
    return factory


def build(recipe: Recipe, code: Code) -> nn.Module:
    """The untrained module, in float32 on the CPU, with its layers' caches off."""
    factory = load_factory(recipe, code)
    try:
        with torch.random.fork_rng([]):  # a factory that seeds must not seed its caller
            module = factory(**recipe.arguments)
    except (Exception, SystemExit) as error:
        hint = "; give its arguments with --set KEY=VALUE" * isinstance(error, TypeError)
        raise BadModel(f"cannot build {recipe.factory}: {code.describe(error)}{hint}") from error
    if not isinstance(module, nn.Module):
        raise BadModel(f"{recipe.factory} returned a {type(module).__name__}, not a torch.nn.Module")
    for layer in module.modules():
        if getattr(layer, "cached", None) is True:  # it would answer every query from the first graph
            emptied = {name: None for name in vars(layer) if name.startswith("_cached")}
            vars(layer).update(emptied, cached=False)
    return module.cpu().float()


def as_logits(scores: Tensor, returns: Returns, kind: str = "classes") -> Tensor:
    """From a score for each output. Of two classes, the second's alone will do."""
    if kind == "values":
        return scores
    if returns == "probs":
        scores = scores.log()
    if returns != "logits" and (kind == "labels" or scores.shape[1] == 1):
        scores = scores - (-scores.expm1()).clamp(min=1e-8).log()
    if kind == "classes" and scores.shape[1] == 1:
        scores = F.pad(scores, (1, 0))
    return scores.clamp(min=LOWEST)
