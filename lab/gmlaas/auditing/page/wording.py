"""The report's verdict, in sentences."""

from collections.abc import Iterator

from gmlaas.auditing.phrases import counted, dollars, duration, listed, pace, percent, points, target
from gmlaas.auditing.report import PolicyResult, Price, Report
from gmlaas_attacker.attacks import ATTACKS, build_attack
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_shared.card import Knowledge

HOLDING: dict[Knowledge, str] = {
    "data-free": "no data",
    "statistics": "data statistics",
    "foreign data": "another dataset",
    "real data": "real data",
}
NOISE = 1.5  # the factor within which two latencies count as equal
UPPER_BOUND = (
    "A measured attack is an upper bound on the attacker's cost: a better one may need fewer queries, "
    "and may get through a policy that held here."
)


def verdict(report: Report) -> list[str]:
    return [headline(report), *findings(report).values(), UPPER_BOUND]


def headline(report: Report) -> str:
    name, goal = report.model.name, target(report.goal)
    if cheapest := _cheapest(report):
        level, price = cheapest
        attacker = f"An attacker with {HOLDING[level]}"
        return f"{attacker} copies {name} to {goal} fidelity in {price.queries:,} queries."
    if report.control.failed:
        return f"The audit of {name} is undecided: the attacks failed on this model, even undefended."
    if all(level.complete for level in report.given.levels.values()):
        return f"No tested attack copied {name} to {goal} fidelity within {_horizon(report)}."
    return f"The audit of {name} is undecided: some attacks did not finish."


def findings(report: Report) -> dict[str, str]:
    """What a reader must know beside the headline, by topic."""
    topics = {
        "Today": _exposure(report),
        "Unproven": _unproven(report),
        "Listing": _listing(report),
        "Advice": _advice(report),
        "Still open": _remaining(report),
        "Your limit": _gate(report),
    }
    return {topic: text for topic, sentences in topics.items() if (text := " ".join(sentences))}


def attacks(report: Report) -> dict[str, str]:
    """What each attack does. Built-ins only, since rendering a stored report must load no code it names."""
    used = {trial.method for policy in report.policies for trial in policy.trials}
    return {name: build_attack(name, {}).summary for name in ATTACKS if name in used}


def defenses(report: Report) -> dict[str, str]:
    used = {name for policy in report.policies for name in policy.settings["defense"]}
    return {name: build_defense(name, {}).summary for name in DEFENSES if name in used}


def _cheapest(report: Report) -> tuple[Knowledge, Price] | None:
    """The least knowledge with which the given policy was beaten."""
    prices = ((name, level.at(report.goal).price) for name, level in report.given.levels.items())
    return next(((name, price) for name, price in prices if price), None)


def _horizon(report: Report) -> str:
    return f"{report.options.budget:,} queries over {counted(report.options.keys, 'key')}"


def _exposure(report: Report) -> Iterator[str]:
    if cheapest := _cheapest(report):
        yield f"Under the given policy, that copy {_cost(report, cheapest[1])}."
    levels = report.given.levels.items()
    if bests := [f"{percent(level.fidelity)} with {HOLDING[name]}" for name, level in levels if level.curve]:
        yield f"Within {_horizon(report)}, the best copy reaches {listed(bests)}."
    yield f"Always giving the commonest answer scores {percent(report.model.majority_fidelity)}."


def _unproven(report: Report) -> Iterator[str]:
    control = report.control
    for name, why in control.failed.items():
        yield (
            f"The attacks with {HOLDING[name]} failed on this model: without defenses or budget they reach "
            f"{percent(control.undefended[name])}, and {why}."
        )
    if control.failed:
        yield "Their figures are no sign of safety."
    short = [n for n, best in control.undefended.items() if best < report.goal and n not in control.failed]
    if short:
        bests = listed(f"{percent(control.undefended[name])} with {HOLDING[name]}" for name in short)
        yield (
            f"Without defenses or budget, the best copy also reaches only {bests}. So the attacks may only "
            "have had too few queries: audit again with a larger --budget."
        )


def _cost(report: Report, price: Price) -> str:
    money, keys = f"costs {dollars(price.dollars)}", counted(report.options.keys, "key")
    if price.wait_seconds is None:
        return f"{money} and takes the budgets of {price.keys:,} keys"
    if report.given.settings["rate"] == "off":
        return f"{money}, and there is no rate limit to slow it"
    if not price.wait_seconds:
        return f"{money} and fits in the burst of {keys}, so the rate limit does not slow it"
    return f"{money} and takes {duration(price.wait_seconds)} with {keys}, as worked out from the rate limit"


def _listing(report: Report) -> Iterator[str]:
    if listing := report.given.listing:
        what = "node" if report.model.task == "node" else "pair of nodes"
        yield (
            f"No copy is needed for the hosted graph: asking about every {what} by id takes "
            f"{listing.price.queries:,} queries, which {_cost(report, listing.price)}."
        )


def _advice(report: Report) -> Iterator[str]:
    given, chosen = report.given, report.chosen
    if len(report.policies) == 1:
        where = f", where {chosen.objection}" if chosen.objection else ""
        yield f"No other policy was tested, so policy.toml is the given one{where}."
    elif chosen.objection:
        yield f"No tested policy is acceptable, so policy.toml is the given one, where {chosen.objection}."
    elif chosen is given:
        yield "Keep the given policy: no candidate did clearly better at a cost that clients can bear."
    else:
        moves = [
            f"from {percent(level.fidelity)} to {percent(chosen.levels[name].fidelity)} with {HOLDING[name]}"
            for name, level in given.levels.items()
        ]
        added = [name for name in chosen.settings["defense"] if name not in given.settings["defense"]]
        before, honest = (policy.benign[report.options.clients] for policy in (given, chosen))
        yield f"Ship “{chosen.name}”."
        yield from (f"{name.capitalize()} {defenses(report)[name]}." for name in added)
        yield (
            f"The best copy goes {listed(moves)}. Honest clients' accuracy is "
            f"{percent(honest.accuracy)} ({points(honest.loss)}), and their median request takes "
            f"{honest.median_ms:.1f} ms{_change(before.median_ms, honest.median_ms)}."
        )
        yield from burdens(report, chosen)
    yield from _pace(report)


def _change(before: float | None, now: float | None) -> str:
    if not (before and now):
        return ""
    return ", about as now" if 1 / NOISE < now / before < NOISE else f" in place of {before:.1f}"


def _pace(report: Report) -> Iterator[str]:
    if now := pace(report.chosen, report.options.clients):
        by_id = (
            pace(report.given, "ids") if report.given.listing and report.options.clients != "ids" else None
        )
        yield (
            f"Worked out from the rate limit, an honest key gets about {now} requests a minute past its burst"
            + (f", against {by_id} by id{' today' * (not report.chosen.listing)}." if by_id else ".")
        )


def _remaining(report: Report) -> Iterator[str]:
    goal, acceptable = report.goal, [policy for policy in report.policies if not policy.objection]
    open_to = [name for name, level in report.chosen.levels.items() if level.breaks(goal)]
    always = [name for name in open_to if not any(policy.levels[name].holds(goal) for policy in acceptable)]
    if len(report.policies) == 1:
        always = []
    for start, names in {
        "No tested policy that honest clients can bear stops": always,
        "This policy does not stop": [name for name in open_to if name not in always],
    }.items():
        if names:
            holding = listed((HOLDING[name] for name in names), "or")
            yield f"{start} an attacker with {holding} from reaching {target(goal)}."


def _gate(report: Report) -> Iterator[str]:
    if report.gate:
        level = report.given.levels[name := report.options.knowledge]
        ending = {
            "held": f"held: the best copy reached {percent(level.fidelity)}",
            "exceeded": f"is exceeded: {level.attack} reached {percent(level.fidelity)}",
            "undecided": "is undecided: "
            + ("an attack did not finish" if level.proves else "the attacks failed on this model"),
        }
        limit = f"The limit of {target(report.goal)} for an attacker with {HOLDING[name]}"
        yield f"{limit} {ending[report.gate]}."


def burdens(report: Report, *policies: PolicyResult) -> Iterator[str]:
    """What these policies' changes ask of honest clients, beyond accuracy and latency. Each is said once."""
    before, whole = report.given.settings, report.given.benign["subgraphs"]
    if any(policy.settings["output"] != before["output"] for policy in policies):
        yield "With labels only, clients no longer get probabilities."
    if any(policy.settings["node_ids"] != before["node_ids"] for policy in policies):
        each = whole.queries / whole.requests
        cost = f"{each:,.0f} queries a request, not one" if each >= 1.5 else "still one query a request"
        yield f"With node ids off, clients that ask by id must send their own data: {cost}."
    if any(policy.settings["budget"] != before["budget"] for policy in policies):
        honest = report.given.benign[report.options.clients]
        requests = counted(honest.requests, "request")
        yield f"An honest key needs a budget of {honest.queries:,} for its {requests}."
