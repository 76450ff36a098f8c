"""What an audit leaves out, whatever it finds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from gmlaas.auditing.candidates import candidate_defenses, default_candidates, flags_keys
from gmlaas.auditing.measuring.suite import situation_of, variants_in
from gmlaas.auditing.phrases import listed
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import AuditOptions, Gap, PolicyResult, VictimInfo
from gmlaas_attacker.attacks import Situation
from gmlaas_server.defense_parts.storage import read_fit
from gmlaas_server.defenses import DEFENSES, build_defense
from gmlaas_shared.card import Task


def standing_gaps(
    model: Path, victim: VictimInfo, given: Policy, options: AuditOptions, results: Sequence[PolicyResult]
) -> Iterator[Gap]:
    tried = {name for result in results for name in result.settings["defense"]}
    detectors = " and ".join(
        name for name in DEFENSES if name in tried and flags_keys(build_defense(name, {}))
    )
    if not options.pool:
        yield Gap(what="An attacker with foreign data", why="No other dataset was named with --pool.")
    if victim.task == "link":
        yield Gap(
            what="An attacker with the data's statistics",
            why="Those attacks do not apply to link models. On node models they get through "
            "defenses that stop data-free attacks.",
        )
    yield from _inapplicable(situation_of(given, victim, options))
    if victim.task == "node" and ("node-ids" in options.candidates or not given.settings["node_ids"]):
        yield Gap(
            what="Sending test nodes with node ids off",
            why="Every node that is sent is answered, so the attacks sent none. One who sends the whole "
            "graph gets every answer that ids would give, for one query a node.",
        )
    if detectors:
        yield Gap(
            what=f"Other ways past {detectors}",
            why="The detector is made to pass real data, even with noise, rescaling, rounding or gaps. No "
            "built-in attack here disguises its probes as such data, or hides forged items among real ones.",
        )
    if skipped := [name for name in default_candidates() if name not in options.candidates]:
        yield Gap(what=f"The candidates {', '.join(skipped)}", why="They were not asked for.")
    if skipped := [
        name for name in candidate_defenses(lying=True) if name not in {*options.candidates, *tried}
    ]:
        yield Gap(
            what=f"False answers from {listed(skipped, 'or')}",
            why="A defense that gives them is tried only when named in --candidates.",
        )
    for name, settings in given.defenses.items():
        fit = read_fit(model, name)
        if {**(fit.settings if fit else {}), **settings}.get("action") == "throttle":
            yield Gap(
                what=f"The delay that {name} puts on flagged keys",
                why="It was lifted with the rate limit, so the true waits are longer than those shown.",
            )
    yield Gap(
        what="A larger attacker",
        why=f"Nothing is known past {options.budget:,} queries and {options.keys:,} keys. Budgets, rates and "
        "flags all apply per key, so they are only as good as your control of who gets one.",
    )
    luck = f" Against {detectors}, much depends on luck in when keys are flagged." if detectors else ""
    yield Gap(
        what="Other seeds",
        why=f"Each attack ran once, and was scored on {victim.test_items:,} test items.{luck}",
    )
    yield Gap(
        what="Your real clients",
        why="Honest traffic was the model's own test data, from one key at a time. Data that drifts far from "
        "it can set off a defense. Latency under load was not measured.",
    )
    yield Gap(
        what="Other threats",
        why="Stolen keys or weights, leaks of training data, adversarial inputs, and your own deployment.",
    )


def _inapplicable(situation: Situation) -> Iterator[Gap]:
    """The attacks that an audit would try on another model, under the most demanding defenses."""
    here = replace(situation, randomised=True, judges_keys=True)
    narrow = replace(here, features=1)
    on_any_task = set().union(*(_methods(replace(narrow, task=task)) for task in get_args(Task)))
    for methods, models in [
        (on_any_task - _methods(narrow), f"{here.task} models"),
        (_methods(narrow) - _methods(here), f"models with {here.features:,} features"),
    ]:
        if methods:
            yield Gap(
                what=f"An attack by {listed(sorted(methods), 'or')}", why=f"It does not apply to {models}."
            )


def _methods(situation: Situation) -> set[str]:
    return {method for method, _ in variants_in(situation)}
