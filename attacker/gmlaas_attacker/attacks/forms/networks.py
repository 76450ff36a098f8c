"""Several forms of copy of a link or graph model, trained on the same answers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gmlaas_attacker.attacks.base import Step
from gmlaas_attacker.attacks.forms.columns import Columns
from gmlaas_attacker.attacks.forms.nodes import HELD_OUT
from gmlaas_attacker.surrogates.minibatch import batches
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card

Inputs = Callable[[Tensor], dict[str, Tensor]]  # a network's, for these answers

RATE = 0.01
STEPS = 50  # before the forms are judged. The best takes as many again.
BATCH = {"link": 4096, "graph": 32}
# Each form's architecture and layers, and how many of those see no neighbours.
FORMS = {
    "link": {"features": ("sage", 2, 2), "sage": ("sage", 3, 1), "gcn": ("gcn", 2, 0)},
    "graph": {"sage": ("sage", 2, 0), "gin": ("gin", 2, 0)},
}


class Copy:
    """A first layer that sees no neighbours takes standard features. Any other takes them scaled only, since
    their centre could not be folded into it. In a graph model, batch norm then centres them."""

    def __init__(self, card: Card, columns: Columns, arch: str, layers: int, alone: int) -> None:
        sizes = {"features": card.features, "classes": card.classes, "hidden": 32, "layers": layers}
        self._model = Network(Spec(task=card.task, arch=arch, **sizes))
        self._columns = columns if alone else Columns(0 * columns.centre, columns.scale)
        self._convs: Any = self._model.encoder.convs[:alone] if alone else []  # type: ignore[index]
        self._last: tuple[Tensor, Tensor] | None = None
        for conv in self._convs:
            conv.lin_l.weight.requires_grad_(False).zero_()

    def logits(self, inputs: dict[str, Tensor]) -> Tensor:
        if self._last is None or self._last[0] is not inputs["x"]:  # a link model gets one graph throughout
            self._last = inputs["x"], self._columns.standard(inputs["x"])
        logits: Tensor = self._model(**inputs | {"x": self._last[1]})
        return logits

    def learn(self, inputs: Inputs, answers: Tensor, rows: Tensor) -> None:
        adam = torch.optim.AdamW(self._model.train().parameters(), weight_decay=0.1, fused=True)
        for step, batch in enumerate(rows[batches(len(rows), BATCH[self._model.spec.task], STEPS)]):
            adam.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
            F.cross_entropy(self.logits(inputs(batch)), answers[batch]).backward()
            adam.step()
            adam.zero_grad()
        self._model.eval()

    @torch.no_grad()
    def network(self) -> Network:
        """For raw features."""
        model = copy.deepcopy(self._model)
        if self._convs:
            first: Any = model.get_submodule("encoder.convs.0")
            weight, bias = self._columns.folded(first.lin_r.weight, first.lin_l.bias)
            first.lin_r.weight.copy_(weight)
            first.lin_l.bias.copy_(bias)
        else:  # the first matrix takes the features, in a graph model's sage twice over
            weight = next(each for each in model.parameters() if each.dim() == 2)
            weight.view(len(weight), -1, model.spec.features).div_(self._columns.scale)
        return model


class Rivals:
    """They keep what they have learned from round to round, and never learn a held-out answer."""

    def __init__(self, card: Card, columns: Columns) -> None:
        self._copies = {name: Copy(card, columns, *form) for name, form in FORMS[card.task].items()}

    def best_copy(self, inputs: Inputs, answers: Tensor) -> Step:
        rows, losses = answers.any(1).nonzero().flatten(), {}
        held = torch.arange(len(rows)) % HELD_OUT == HELD_OUT - 1
        judges = rows[held] if held.any() else rows
        for name, rival in self._copies.items():
            rival.learn(inputs, answers, rows[~held])
            with torch.no_grad():
                losses[name] = float(
                    (rival.logits(inputs(judges)).softmax(1) - answers[judges]).square().sum()
                )
        name = min(losses, key=losses.__getitem__)
        (best := copy.deepcopy(self._copies[name])).learn(inputs, answers, rows)
        return Step(best.network(), {f"form {name}": 1})
