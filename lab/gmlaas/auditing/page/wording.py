"""The report's verdict, in plain words."""

from collections.abc import Iterator

from gmlaas.auditing.judging.conclusions import is_traced
from gmlaas.auditing.phrases import HOLDING, counted, dollars, listed, percent, points, target, wait
from gmlaas.auditing.policies import GIVEN
from gmlaas.auditing.report import Level, PolicyResult, Price, Report
from gmlaas_attacker.attacks import ATTACKS, build_attack
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_shared.card import Knowledge

UPPER_BOUND = (
    "Each cost is an upper bound: a better attack may need fewer queries, or pass a policy that held."
)


def verdict(report: Report) -> list[str]:
    return [headline(report), *(f"{topic}: {text}" for topic, text in findings(report).items()), UPPER_BOUND]


def headline(report: Report) -> str:
    name = report.model.name
    if cheapest := _cheapest(report):
        level, price = cheapest
        return f"Someone with {HOLDING[level]} can copy {name} in at most {price.queries:,} queries."
    if report.control.failed:
        return f"The audit of {name} is undecided: the attacks failed on this model, even undefended."
    if all(level.holds(report.goal) for level in report.given.levels.values()):
        return f"No tested attack copied {name} within {report.options.budget:,} queries."
    return f"The audit of {name} is undecided: {_doubt(report, *report.given.levels.values())}."


def findings(report: Report) -> dict[str, str]:
    """What a reader must know beside the headline, by topic."""
    topics = {
        "Risk": _risk(report),
        "Price": _price(report),
        "Next step": _next_step(report),
        "Still open": _still_open(report),
        "Your limit": _gate(report),
    }
    return {topic: text for topic, sentences in topics.items() if (text := " ".join(sentences))}


def title(policy: PolicyResult) -> str:
    return "today's settings" if policy.name == GIVEN else policy.name


def status(level: Level, goal: float) -> str:
    if level.breaks(goal):
        return "copied, traced" if is_traced(level) else "copied"
    return "held" if level.holds(goal) else "unclear"


def is_advised(report: Report, policy: PolicyResult) -> bool:
    """Today's settings are not advised merely because nothing better was found."""
    holds = policy.levels[report.options.knowledge].holds(report.goal)
    return policy is report.chosen and not policy.objection and bool(policy.changes or holds)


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


def _holding(names: list[Knowledge]) -> str:
    return listed((HOLDING[name] for name in names), "or")


def _doubt(report: Report, *levels: Level) -> str:
    if not all(level.proves for level in levels):
        return "the attacks failed on this model"
    if not all(level.complete for level in levels):
        return "an attack did not finish"
    return f"some runs of an attack reached {target(report.goal)}, and others did not"


def _risk(report: Report) -> Iterator[str]:
    goal, guessing = target(report.goal), f"{report.model.guessing:.0%}"
    if report.model.kind == "values":
        yield f"A copy would explain at least {goal} of the variation in your model's answers."
    else:
        yield f"A copy would give your model's answer at least {goal} of the time; guessing gets {guessing}."
    cheapest, levels = _cheapest(report), report.given.levels
    if cheapest:
        yield f"The attack went on to {percent(levels[cheapest[0]].score)}."
    elif scores := [level.score for level in levels.values() if level.score]:
        yield f"The best attack reached {percent(max(scores))}."
    if failed := list(report.control.failed):
        yield f"Our attacks with {_holding(failed)} fail even without defenses, which is no sign of safety."
    elif any(best < report.goal for best in report.control.undefended.values()):
        yield "Some attacks were still improving: audit again with a larger --budget."


def _price(report: Report) -> Iterator[str]:
    if cheapest := _cheapest(report):
        price, each = cheapest[1], f"${report.options.price:g}"
        yield (
            f"That {target(report.goal)} copy costs at most {dollars(price.dollars).removeprefix('under ')}, "
            f"at an assumed {each} per 1,000 queries (one query is one prediction)."
        )
        if price.wait_seconds is None:
            yield f"It takes the budgets of {price.keys:,} keys."
        elif price.one_key_wait_seconds == 0:
            yield "One key is enough, with no waiting."
        else:
            yield f"Under your rate limit: {wait(price, report.options.keys)}."


def _next_step(report: Report) -> Iterator[str]:
    given, chosen = report.given, report.chosen
    if chosen.objection:
        yield f"Today's settings need changing: {chosen.objection}."
    if not chosen.changes:
        if is_advised(report, chosen):
            yield "Keep today's settings, which policy.toml repeats."
        elif len(report.policies) == 1:
            yield "No other policy was tested, so policy.toml only repeats today's settings."
        else:
            yield "No tested policy does better and spares your customers, so policy.toml changes nothing."
        return
    added = [name for name in chosen.settings["defense"] if name not in given.settings["defense"]]
    turns_on = f", which turns on the defense{'s' * (len(added) > 1)} {listed(added)}" if added else ""
    yield f"Serve with policy.toml{turns_on}."
    stopped = [
        n
        for n, level in chosen.levels.items()
        if level.holds(report.goal) and given.levels[n].breaks(report.goal)
    ]
    if stopped:
        yield f"It stopped every tested attack with {_holding(stopped)}."
    elif _cheapest(report):
        yield "It stops none of the copies."
    if given.listing and not chosen.listing:
        yield "It ends the buying of every answer by id."
    if worst := chosen.worst_served:
        tested = counted(len(chosen.customers), "kind")
        if points(worst.loss) == "nothing":
            yield f"None of {tested} of honest customer lost accuracy."
        else:
            yield f"The worst-served of {tested} of honest customer lost {points(worst.loss)} of accuracy."
    if chosen.lies:
        yield "It gives false answers on purpose."
    for setting, burden in {
        "output": "Customers no longer get probabilities.",
        "node_ids": "Customers can no longer ask by id.",
        "budget": f"Each key gets {chosen.settings['budget']} queries in all.",
    }.items():
        if chosen.settings[setting] != given.settings[setting]:
            yield burden


def _still_open(report: Report) -> Iterator[str]:
    chosen = report.chosen
    copied = {name: level for name, level in chosen.levels.items() if level.breaks(report.goal)}
    if chosen.changes and copied:
        most = max(price.queries for level in copied.values() if (price := level.at(report.goal).price))
        yield f"Someone with {_holding(list(copied))} still gets a copy, in at most {most:,} queries."
    if named := [trial.queries for trial in chosen.trials if trial.traced and copied]:
        yield f"Copies were traced to your API, but none from fewer than {min(named):,} queries."
    if listing := chosen.listing:
        what = "node" if report.model.task == "node" else "pair of nodes"
        yield (
            f"Any customer can buy the answer for every {what} of the graph on your server, "
            f"for {dollars(listing.price.dollars)}."
        )


def _gate(report: Report) -> Iterator[str]:
    if report.gate:
        level = report.given.levels[name := report.options.knowledge]
        ending = {
            "held": f"held: the best attack reached {percent(level.score)}",
            "exceeded": f"is exceeded: {level.attack} reached {percent(level.score)}",
            "undecided": f"is undecided: {_doubt(report, level)}",
        }
        yield f"{target(report.goal)} for an attacker with {HOLDING[name]} {ending[report.gate]}."
