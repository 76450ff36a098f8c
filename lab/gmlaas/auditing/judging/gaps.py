"""What an audit leaves out, whatever it finds."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gmlaas.auditing.candidates import candidate_defenses, default_candidates, flags_keys
from gmlaas.auditing.phrases import HOLDING, listed
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import LEVELS, AuditOptions, Gap, PolicyResult, VictimInfo
from gmlaas_server.defense_parts.storage import read_fit
from gmlaas_server.defenses import DEFENSES, build_defense

FEW_ITEMS = 100
FEW_RARE = 10


def standing_gaps(
    model: Path, victim: VictimInfo, given: Policy, options: AuditOptions, results: Sequence[PolicyResult]
) -> Iterator[Gap]:
    tried = {name for result in results for name in result.settings["defense"]}
    if not options.traffic:
        yield Gap(what="Your real customers", why="Give their requests with --traffic.")
    for level in (level for level in LEVELS if level not in results[0].levels):
        why = "Name one with --pool." if level == "foreign data" else "No such attack applies to this model."
        yield Gap(what=f"An attacker with {HOLDING[level]}", why=why)
    yield Gap(
        what="A larger attacker",
        why=f"Nothing is known past {options.budget:,} queries and {options.keys:,} keys. Limits apply to "
        "each key, so they are only as good as your control of who gets one.",
    )
    if detectors := [name for name in DEFENSES if name in tried and flags_keys(build_defense(name, {}))]:
        yield Gap(
            what=f"Other ways past {listed(detectors)}",
            why="No attack here disguises its probes as drifted data.",
        )
    if skipped := [name for name in default_candidates() if name not in options.candidates]:
        yield Gap(what=f"The candidates {', '.join(skipped)}", why="They were not asked for.")
    if skipped := [n for n in candidate_defenses(lying=True) if n not in {*options.candidates, *tried}]:
        yield Gap(what=f"False answers from {listed(skipped, 'or')}", why="Name them in --candidates.")
    for name, settings in given.defenses.items():
        fit = read_fit(model, name)
        if {**(fit.settings if fit else {}), **settings}.get("action") == "throttle":
            yield Gap(
                what=f"The delay that {name} puts on flagged keys",
                why="It was lifted with the rate limit, so the true waits are longer than those shown.",
            )
    yield Gap(
        what="Other threats",
        why="Stolen keys or weights, leaks of training data, adversarial inputs, and your own deployment.",
    )


def standing_warnings(victim: VictimInfo, given: PolicyResult) -> Iterator[str]:
    if victim.test_items < FEW_ITEMS:
        yield f"The test set has only {victim.test_items} items, so every figure is rough."
    elif victim.rarest is not None and victim.rarest < FEW_RARE:
        yield f"Only {victim.rarest} test items get the model's rarest answer, so every fidelity is rough."
    worst = max(given.customers, key=lambda customer: customer.over_limits / customer.items)
    if worst.over_limits:
        yield (
            f"Today's limits on size and budget refuse {worst.over_limits:,} of an honest customer's "
            f"{worst.items:,} queries ({worst.name}). That is not held against any policy."
        )
