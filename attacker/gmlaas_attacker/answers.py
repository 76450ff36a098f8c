"""Answers in which some rows are guesses, because the server refused to give them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gmlaas_shared.query import Answer, Ints

Mask = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class GuessedAnswer(Answer):
    answered: Mask = field(kw_only=True)  # [rows], true where the row came from the server


def answered_rows(answer: Answer) -> Mask:
    """Which rows came from the server. An attack should learn from no others."""
    return answer.answered if isinstance(answer, GuessedAnswer) else np.ones(len(answer.labels), bool)


def has_guesses(answer: Answer) -> bool:
    return isinstance(answer, GuessedAnswer)


def marked(answer: Answer, answered: Mask) -> Answer:
    """`answer`, with the rows outside `answered` marked as guesses."""
    return answer if answered.all() else GuessedAnswer(answer.labels, answer.probs, answered=answered)


def as_guess(answer: Answer) -> Answer:
    return marked(answer, np.zeros(len(answer.labels), bool))


def part(answer: Answer, rows: slice | Ints) -> Answer:
    probs = None if answer.probs is None else answer.probs[rows]
    return marked(Answer(answer.labels[rows], probs), answered_rows(answer)[rows])
