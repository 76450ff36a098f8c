"""Choosing a form by the answers that it has not learned."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from gmlaas_shared.backbones import Network

HELD_OUT = 4  # every fourth answer judges the forms


class Form(Protocol):
    """Rows are numbered in the order in which they were asked."""

    def trial(self, answers: Tensor, learned: Tensor, judged: Tensor) -> Tensor:
        """Learn the answers to the rows `learned`, and give the logits of the rows `judged`."""

    def final(self, answers: Tensor, rows: Tensor) -> Network:
        """A network for raw features that has learned all of `rows`. Later trials do not know of it."""


def best_form(forms: Mapping[str, Form], answers: Tensor) -> tuple[Network, dict[str, float]]:
    """The first of the forms that best predict held-out answers, and a note that names it."""
    rows, losses = answers.any(1).nonzero().flatten(), {}
    held = torch.arange(len(rows)) % HELD_OUT == HELD_OUT - 1
    judged = rows[held] if held.any() else rows
    for name, form in forms.items():
        probs = form.trial(answers, rows[~held], judged).softmax(1)
        losses[name] = float((probs - answers[judged]).square().sum())  # one confident error must not decide
    name = min(losses, key=losses.__getitem__)
    return forms[name].final(answers, rows), {f"form {name}": 1}
