"""The report's figures as text, and its verdict as sentences."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from gmlaas.auditing.report import Knowledge, Outcome, Price, Report
from gmlaas_server.settings import exact_settings

HOLDING: dict[Knowledge, str] = {
    "data-free": "no data",
    "statistics": "statistics of the data",
    "foreign data": "another dataset",
    "real data": "real data",
}
UPPER_BOUND = (
    "A measured attack is an upper bound on the attacker's cost: a better one may need fewer queries, "
    "and may get through a policy that held here."
)


def percent(share: float | None, digits: int = 1) -> str:
    return "none" if share is None else f"{share:.{digits}%}"


def target(share: float) -> str:
    return f"{100 * share:.4g}%"


def dollars(amount: float) -> str:
    return "under $0.01" if 0 < amount < 0.01 else f"${amount:,.2f}"


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("years", 365 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def waits(price: Price, keys: int) -> str:
    texts = {
        count: "over budget" if seconds is None else f"waits {duration(seconds)}" if seconds else "no wait"
        for count, seconds in ((keys, price.wait_seconds), (1, price.one_key_wait_seconds))
    }
    if len({*texts.values()}) == 1:
        return texts[1]
    return "; ".join(f"{text} with {counted(count, 'key')}" for count, text in texts.items())


def points(loss: float | None) -> str:
    if loss is None or not round(100 * loss, 1):
        return "no loss"
    return f"{abs(100 * loss):.1f} points {'lower' if loss > 0 else 'higher'}"


def listed(words: Iterable[str], joint: str = "and") -> str:
    *others, last = words
    return f"{', '.join(others)} {joint} {last}" if others else last


def traits(settings: dict[str, Any], hosted: bool) -> list[str]:
    """A policy in a few words each."""
    policy = exact_settings(**settings)
    return [
        {"labels": "labels only", "probs": "probabilities"}[policy.output],
        *[f"node ids {'on' if policy.node_ids else 'off'}"] * hosted,
        f"{policy.rate} a key, burst {policy.limit.burst:,}" if policy.limit else "no rate limit",
        "no budget" if policy.budget is None else f"budget {policy.budget:,} a key",
        ", ".join(policy.active_defenses()) or "no defenses",
    ]


def verdict(report: Report) -> list[str]:
    """The headline, then what a reader must know beside it."""
    sentences = [*_exposure(report), *_listing(report), *advice(report), *_remaining(report)]
    return [*sentences, *_gate(report), UPPER_BOUND]


def _exposure(report: Report) -> Iterator[str]:
    levels, options, name, goal = report.given.levels, report.options, report.model.name, report.goal
    horizon = f"{options.budget:,} queries over {counted(options.keys, 'key')}"
    weakest = next((level for level in levels if levels[level].breaks(goal)), None)
    if weakest:
        price = levels[weakest].at(goal).price
        assert price is not None
        yield (
            f"An attacker with {HOLDING[weakest]} copies {name} to {target(goal)} fidelity "
            f"in {price.queries:,} queries."
        )
        yield f"Under the given policy {_cost(price, options.keys)}."
    elif all(level.complete for level in levels.values()):
        yield f"No tested attack copied {name} to {target(goal)} fidelity within {horizon}."
    else:
        yield f"The audit of {name} is undecided: some attacks did not finish."
    if bests := [
        f"{percent(level.fidelity)} with {HOLDING[name]}" for name, level in levels.items() if level.curve
    ]:
        yield (
            f"Within {horizon}, the best copy agrees with the model on {listed(bests)}. "
            f"Always giving the commonest answer scores {percent(report.model.majority_fidelity)}."
        )


def _cost(price: Price, keys: int) -> str:
    if price.wait_seconds is None:
        return f"that costs {dollars(price.dollars)}, and is more than the budgets of {counted(keys, 'key')}"
    if not price.wait_seconds:
        return f"that costs {dollars(price.dollars)}, and no rate limit makes {counted(keys, 'key')} wait"
    return (
        f"that costs {dollars(price.dollars)} and takes {duration(price.wait_seconds)} "
        f"over {counted(keys, 'key')}, as worked out from the rate limit"
    )


def _listing(report: Report) -> Iterator[str]:
    if listing := report.given.listing:
        what = "node" if report.model.task == "node" else "pair of nodes"
        yield (
            f"Asking by id lists the answer for every {what} in {listing.price.queries:,} queries, "
            f"with no copy needed: {_cost(listing.price, report.options.keys)}."
        )


def advice(report: Report) -> Iterator[str]:
    given, chosen = report.given, report.chosen
    if chosen.objection:
        yield f"No tested policy is acceptable, so policy.toml is the given one, where {chosen.objection}."
    elif len(report.policies) == 1:
        yield "No other policy was tested, so policy.toml is the given one."
    elif chosen is given:
        yield "Keep the given policy: no candidate did clearly better at a cost that clients can bear."
    else:
        moves = [
            f"from {percent(before.fidelity)} to {percent(chosen.levels[name].fidelity)} with {HOLDING[name]}"
            for name, before in given.levels.items()
        ]
        benign = chosen.benign[report.options.clients]
        yield (
            f"Recommended: {chosen.name}. The best copy goes {listed(moves)}. Honest clients' accuracy is "
            f"{percent(benign.accuracy)} ({points(benign.loss)})."
            + "".join(f" {burden}" for burden in burdens(report, chosen))
        )


def _remaining(report: Report) -> Iterator[str]:
    goal, acceptable = report.goal, [policy for policy in report.policies if not policy.objection]
    if open_to := [name for name, level in report.chosen.levels.items() if level.breaks(goal)]:
        everyone = all(policy.levels[name].breaks(goal) for policy in acceptable for name in open_to)
        subject = "No tested policy that honest clients can bear stops" if everyone else "It does not stop"
        holding = listed((HOLDING[name] for name in open_to), "or")
        yield f"{subject} an attacker with {holding} from reaching {target(goal)}."


def _gate(report: Report) -> Iterator[str]:
    if report.gate:
        level = report.given.levels[name := report.options.knowledge]
        ending = {
            "held": f"held: the best copy reached {percent(level.fidelity)}",
            "exceeded": f"is exceeded: {level.attack} reached {percent(level.fidelity)}",
            "undecided": "is undecided: an attack did not finish",
        }
        limit = f"The limit of {target(report.goal)} for an attacker with {HOLDING[name]}"
        yield f"{limit} {ending[report.gate]}."


def burdens(report: Report, policy: Outcome) -> Iterator[str]:
    """What a policy's changes ask of honest clients, beyond accuracy and latency."""
    before, now, whole = report.given.settings, policy.settings, policy.benign["subgraphs"]
    each = whole.queries / whole.requests
    if now["output"] != before["output"]:
        yield "Clients no longer get probabilities."
    if now["node_ids"] != before["node_ids"]:
        yield (
            f"Clients must hold their own data and send a neighbourhood, {each:,.0f} queries on average, "
            "where an id cost one."
        )
    if now["budget"] != before["budget"]:
        lasts = counted(math.floor(now["budget"] / each), "average request")
        by_id = f", or {counted(now['budget'], 'id')}" * bool(policy.listing)
        yield f"A key is spent after about {lasts}{by_id}."
