"""How an attack divides its budget into rounds, after each of which it learns."""

import itertools
from collections.abc import Iterator


def rounds(budget: int, ends: Iterator[int] | None = None, spent: int = 0, stretch: float = 1) -> list[int]:
    """The size of each round, from `spent` up to `budget`.

    Rounds stop at `ends` whatever the budget, so the checkpoint there is what a run with that budget would
    end on. A round runs on to the budget if that is less than `stretch` times its end.
    """
    sizes = []
    ends = ends or round_numbers(20, 30, 50, 70, 100, 150)
    while spent < budget:
        end = next(ends)
        if stretch * end > budget:
            end = budget
        sizes.append(end - spent)
        spent = end
    return sizes


def few_rounds(budget: int) -> list[int]:
    """For an attack that trains several surrogates in each round, or one for long."""
    return rounds(budget, round_numbers(20, 50, 100), stretch=1.5)


def round_numbers(*firsts: int) -> Iterator[int]:
    """These, then ten times these, and so on."""
    return (first * 10**power for power in itertools.count() for first in firsts)
