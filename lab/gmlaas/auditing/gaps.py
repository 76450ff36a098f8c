"""What an audit leaves out, whatever it finds."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from gmlaas.auditing.phrases import listed
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import DEFAULT_CANDIDATES, LYING_CANDIDATES, Gap, Options, Outcome, Subject
from gmlaas.auditing.suite import SEARCHABLE, searchable
from gmlaas_server.defense_parts.storage import read_fit


def standing_gaps(
    model: Path, subject: Subject, given: Policy, options: Options, outcomes: Sequence[Outcome]
) -> Iterator[Gap]:
    tried = {name for outcome in outcomes for name in outcome.settings["defense"]}
    detectors = " and ".join(name for name in ("guard", "decoy") if name in tried)
    if not options.pool:
        yield Gap(what="An attacker with foreign data", why="No other dataset was named with --pool.")
    if subject.task == "link":
        yield Gap(
            what="An attacker with the data's statistics",
            why="Those attacks do not apply to link models. On node models they get through "
            "defenses that stop data-free attacks.",
        )
    elif subject.task == "graph":
        yield Gap(what="near-copies", why="It applies to node models only.")
    if not searchable(subject):
        yield Gap(
            what="A search for each feature's scale, without data",
            why=f"forms-free applies to node models with up to {SEARCHABLE} features.",
        )
    if subject.task == "node" and ("node-ids" in options.candidates or not given.settings["node_ids"]):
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
    if skipped := [name for name in DEFAULT_CANDIDATES if name not in options.candidates]:
        yield Gap(what=f"The candidates {', '.join(skipped)}", why="They were not asked for.")
    if skipped := [name for name in LYING_CANDIDATES if name not in {*options.candidates, *tried}]:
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
        why=f"Each attack ran once, and was scored on {subject.test_items:,} test items.{luck}",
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
