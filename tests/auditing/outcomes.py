"""Made-up results of attacks and customers, to judge without a server."""

from pathlib import Path

from gmlaas.auditing.judging import conclusions, figures
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import AttackResult, Checkpoint, Customer, PolicyResult
from gmlaas_server.settings import exact_settings

STORED = Path(__file__).parents[2] / "experiments/results/audit"


def policy(**settings):
    return Policy.given(exact_settings(**settings))


def run(name, *scores, knowledge="data-free", error=None):
    """With a checkpoint at 900 queries, or with real data 50, and at each doubling."""
    first = 50 if knowledge == "real data" else 900
    points = [
        Checkpoint(queries=first * 2**number, fidelity=score, balanced=score, accuracy=score)
        for number, score in enumerate(scores)
    ]
    about = {"name": name, "method": name, "settings": {}, "knowledge": knowledge, "error": error}
    return AttackResult(**about, checkpoints=points, margin=0.03, fidelity=max(scores, default=None))


def customer(refused=0, loss=0.0):
    counts = {"items": 100, "refused": refused, "over_limits": 0, "changed": 0, "flagged": False}
    return Customer(name="c", **counts, loss=loss + refused / 100, classes=[])


def outcome(report, free, real=0.95, changes=(), error=None, options=None, **served):
    """A data-free attack that ends at `free`, and one with real data."""
    options = options or report.options
    trials = [
        run("a", 0.3, 0.3, 0.3, 0.3, free),
        run("b", error=error),
        run("c", 0.5, real, knowledge="real data"),
    ]
    made = PolicyResult(
        name="+".join(changes),
        settings={},
        changes=changes,
        levels=figures.levels_of(trials, policy(), options, report.model),
        benign={},
        customers=[customer(), customer(**served)],
        listing=None,
        trials=trials,
    )
    return made.model_copy(update={"objection": conclusions.objection_to(made, [customer()] * 2, options)})


def level(report, *trials):
    return figures.level_of(trials, policy(), report.options, report.model)
