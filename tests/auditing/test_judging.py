"""The audit's figures, verdict and choice among measured policies."""

import pytest
from tests.auditing.outcomes import level, outcome, policy, run

from gmlaas.auditing.judging import conclusions, figures
from gmlaas.auditing.phrases import wait
from gmlaas.trials.shortcuts import Enough


@pytest.mark.parametrize(
    ("candidate", "wins"),
    [
        ({"free": 0.4}, True),
        ({"free": 0.89}, False),  # a tie, so the fewest changes
        ({"free": 0.79, "real": 1}, True),
        ({"free": 0.4, "loss": 0.03}, False),
        ({"free": 0.4, "refused": 3}, False),
        ({"free": 0.4, "error": "crashed"}, False),
    ],
)
def test_the_rule(report, candidate, wins):
    both = [outcome(report, 0.9), outcome(report, changes=["x"], **candidate)]
    assert conclusions.recommend(both, report.options, 0.8) is both[wins]


@pytest.mark.parametrize(
    ("free", "error", "knowledge", "gate"),
    [
        (0.7, None, "data-free", "held"),
        (0.2, None, "data-free", "held"),
        (0.7, None, "real data", "exceeded"),
        (0.7, "crashed", "data-free", "undecided"),
        (0.8, "crashed", "data-free", "exceeded"),
    ],
)
def test_the_gate_takes_the_best_checkpoint(report, free, error, knowledge, gate):
    options = report.options.model_copy(update={"max_fidelity": 0.8, "knowledge": knowledge})
    given = outcome(report, free, error=error)
    assert conclusions.gate_of(given, options) == gate
    assert given.levels["data-free"].score == max(free, 0.3)


def test_a_peak_that_other_runs_do_not_share_is_luck(report):
    lucky = level(report, run("a", 0.9, 0.5, 0.5), run("a", 0.5, 0.9, 0.5), run("a", 0.5, 0.5, 0.9))
    assert (lucky.score, lucky.balanced.luck) == (0.5, pytest.approx(0.4)) and lucky.at(0.8).price is None
    # A defense that spoils later answers does not hide what all runs had learned by then.
    early = level(report, *[run("a", 0.5, 0.9, 0.5) for _ in range(3)])
    assert (early.score, early.balanced.luck, early.at(0.8).price.queries) == (pytest.approx(0.9), 0, 1800)


def test_a_limit_that_one_run_in_three_passes_is_undecided(report):
    mixed = level(report, run("a", 0.3, 0.48), run("a", 0.3, 0.78), run("a", 0.3, 0.82))
    assert mixed.balanced.runs == [0.48, 0.78, 0.82] and not mixed.holds(0.8) and not mixed.breaks(0.8)


def test_an_attack_that_was_lucky_once_gives_way_to_the_next(report):
    trials = [run("a", 0.75), run("b", 0.7)]
    assert figures.deciding(trials, report.model, 0.8) == {"a"}
    assert figures.deciding([*trials, run("a", 0.3), run("a", 0.3)], report.model, 0.8) == {"b"}


def test_with_two_classes_a_surrogate_that_is_always_wrong_is_a_copy(report):
    binary = report.model_copy(update={"model": report.model.model_copy(update={"classes": 2})})
    assert level(binary, run("a", 0.4, 0.1)).score == 0.9 and level(report, run("a", 0.4, 0.1)).score == 0.4


@pytest.mark.parametrize(
    ("scores", "why"),
    [
        ((0.3, 0.4, 0.5, 0.6, 0.7), None),
        ((0.3, 0.7, 0.7, 0.7, 0.7), "stopped improving"),
        ((0.2, 0.2, 0.2, 0.2, 0.3), "little better than guessing"),
        ((0.16,), "lucky guess"),
        ((0.9,), None),
    ],
)
def test_attacks_that_fail_on_the_undefended_model_prove_nothing(report, scores, why):
    found = conclusions.why_attacks_fail(level(report, run("a", *scores)), report.model, 20_000, 0.8)
    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("scores", "ends"),
    [
        ((0.5, 0.96), True),
        ((0.85, 0.855), True),
        ((0.85, 0.87), False),
        ((0.5, 0.5, 0.5), False),  # it may yet start
        ((0.5, 0.5, 0.4, 0.5), True),
        ((0.5, 0.5, 0.5, 0.52), False),
    ],
)
def test_an_attack_ends_when_it_has_nothing_left_to_learn(scores, ends):
    curve = [(point.queries, point.balanced) for point in run("a", *scores).checkpoints]
    assert Enough(goal=0.8, top=0.95, patience=5000).is_met(curve) == ends


def test_budgets_and_prices(report):
    options = report.options.model_copy(update={"keys": 20, "price": 2})
    assert conclusions.budget_for(level(report, run("a", 0.3, 0.9)), 20, 0.8) == 40  # of 900 queries
    assert conclusions.aim_of(outcome(report, 0.5), options, 0.8) == "real data"
    assert conclusions.aim_of(outcome(report, 0.5, 0.5), options, 0.8) is None
    price = figures.price_of(4000, policy(rate="2/s", burst=50, budget=1500), options)
    assert (price.dollars, price.keys, price.wait_seconds, price.one_key_wait_seconds) == (8, 3, 75, None)
    assert wait(price, 20) == "75 s with 20 keys"
    assert wait(figures.price_of(1908, policy(), options), 20) == "no wait, even with one key"
