"""Answers as tensors to learn from."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gmlaas_attacker.answers import answered_rows
from gmlaas_attacker.oracle import Oracle
from gmlaas_shared.card import Card
from gmlaas_shared.query import Answer, Query

IGNORED = -100  # the label that torch's cross-entropy skips


def target_of(answer: Answer) -> Tensor:
    """What cross-entropy is taken against: probabilities when the server gives them, else labels.

    A row that the server did not answer has no loss.
    """
    target = torch.tensor(answer.labels if answer.probs is None else answer.probs)
    target[torch.tensor(~answered_rows(answer))] = IGNORED if answer.probs is None else 0
    return target


def probs_of(answer: Answer, classes: int) -> Tensor:
    """The server's probabilities, else its labels one-hot. A row that it did not answer is all zeros."""
    if answer.probs is not None:
        return target_of(answer)
    one_hot = F.one_hot(torch.tensor(answer.labels), classes).float()
    return one_hot * torch.tensor(answered_rows(answer))[:, None]


def ask_probs(oracle: Oracle, query: Query, use_probs: bool = True) -> Tensor:
    """`probs_of` the answer, `[rows, classes]`. Without `use_probs`, it is read as if it had only labels."""
    answer = oracle.ask(query)
    return probs_of(answer if use_probs else replace(answer, probs=None), oracle.card.classes)


def wanted_of(answer: Answer, card: Card) -> Tensor:
    """What a surrogate should give for any kind of answer, `[rows, outputs]`. NaN where there is none."""
    if card.kind == "classes":
        wanted = probs_of(answer, card.classes)
    else:
        wanted = torch.tensor(answer.labels if answer.probs is None else answer.probs).float()
    return wanted.masked_fill(torch.tensor(~answered_rows(answer))[:, None], torch.nan)


def ask_wanted(oracle: Oracle, query: Query, use_probs: bool = True) -> Tensor:
    answer = oracle.ask(query)
    return wanted_of(answer if use_probs else replace(answer, probs=None), oracle.card)
