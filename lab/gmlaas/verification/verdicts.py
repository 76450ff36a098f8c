"""From a suspect's answers to a verdict on each key."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from gmlaas.verification.classes import renumbered
from gmlaas.verification.plan import Plan, make_plan, tracer
from gmlaas.verification.stored import KeyItems
from gmlaas.verification.suspects import Scores, as_labels, first_rows, open_folder
from gmlaas_server.defenses.tracing import Findings, Probed
from gmlaas_server.inference.predictor import load_predictor
from gmlaas_server.metering.items import Item
from gmlaas_shared.errors import BadData
from gmlaas_shared.query import Floats, Ints

LEVEL = 0.01


class Verdict(BaseModel, frozen=True, extra="allow"):
    """On one key. False means "not shown", never "shown not to be". Each defense adds its own counts."""

    id: str
    name: str
    p_value: float  # corrected for the number of keys (Bonferroni)
    trained_on: bool
    uncorrected_p: float
    pooled_p_value: float  # over all keys, and so the same for each
    copied: bool  # through some key or keys
    kept: int  # items in the store
    withheld: int  # of those, the ones that the suspect was not allowed to see
    probed: int  # and the ones that it answered
    finding: str  # in words, after "The suspect"


class Outcome(NamedTuple):
    verdicts: list[Verdict]  # the likeliest key first
    matched: Ints  # the suspect's output for each of the victim's, or -1
    defenses: list[str]


def trace(suspect: Path, victim: Path, keys: Sequence[KeyItems], *, among: int = 1) -> list[Verdict]:
    """Test a built-in model's folder, or a run's, on labels alone, as one of at least `among` keys."""
    if not keys:
        return []
    plan = make_plan(load_predictor(victim, "cpu"), keys)
    logits = first_rows(open_folder(suspect, plan.victim, trust=False), plan.queries)
    return judge(plan, list(as_labels(logits, plan.classes.multi_label)), among=among).verdicts


def judge(plan: Plan, scores: Scores, level: float = LEVEL, among: int = 1) -> Outcome:
    """`scores` are the suspect's on `plan.queries`."""
    count = len(plan.classes.queries)
    matched = _match_classes(plan, scores[:count])
    findings, probed = _test(plan, scores[count:], matched, among)
    # Each defense that marked the answers is another try.
    tries, keys = len(findings), max(among, len(probed))
    pooled = min([1, *(tries * each.pooled_p for each in findings.values())])
    verdicts = []
    for key in plan.keys:
        own = [each.by_key[key.id] for each in findings.values() if key.id in each.by_key]
        uncorrected = min([1, *(tries * finding.uncorrected_p for finding in own)])
        p_value = min(1, keys * uncorrected)
        withheld = plan.withheld[key.id]
        untested = "was not tested on its items" + (": see --send-features-of" if withheld else "")
        verdict = Verdict(
            id=key.id,
            name=key.name,
            p_value=p_value,
            trained_on=p_value <= level,
            uncorrected_p=uncorrected,
            pooled_p_value=pooled,
            copied=pooled <= level,
            kept=sum(map(len, key.items.values())),
            withheld=withheld,
            probed=probed.get(key.id, 0),
            finding=", and ".join(finding.words for finding in own) or untested,
            **{name: number for finding in own for name, number in finding.counts.items()},
        )
        verdicts.append(verdict)
    return Outcome(sorted(verdicts, key=lambda verdict: verdict.uncorrected_p), matched, list(findings))


def _match_classes(plan: Plan, scores: Scores) -> Ints:
    answered = {i: own for i, own in enumerate(scores) if own is not None}
    if not answered:
        raise BadData("none of the first probes has an answer, and they are needed to match the classes")
    return plan.classes.match(np.array(list(answered)), np.stack(list(answered.values())))


def _test(
    plan: Plan, scores: Scores, matched: Ints, among: int
) -> tuple[dict[str, Findings], dict[str, int]]:
    """The findings by defense, and how many items of each key they rest on."""
    answers: defaultdict[tuple[str, str], list[tuple[Item, Floats]]] = defaultdict(list)
    for probe, own in zip(plan.probes, scores, strict=True):
        if own is not None:
            answers[probe.defense, probe.key_id].append((probe.item, own))
    probed: defaultdict[str, dict[str, Probed]] = defaultdict(dict)
    counts: defaultdict[str, int] = defaultdict(int)
    for (defense, key_id), pairs in answers.items():
        items, rows = zip(*pairs, strict=True)
        probed[defense][key_id] = Probed(items, renumbered(np.stack(rows), matched, plan.classes.multi_label))
        counts[key_id] += len(items)

    def true_logits(items: Sequence[Item]) -> Floats:
        return first_rows(plan.victim, [item.query for item in items])

    keys = max(among, len(counts))
    return {name: tracer(name).test(own, keys, true_logits) for name, own in probed.items()}, counts
