"""The policies that an audit tries beside the given one. A defense declares whether it is a candidate."""

from collections.abc import Iterator, Sequence

from gmlaas.auditing.phrases import listed
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import AuditOptions, VictimInfo
from gmlaas_server.defenses import DEFENSES, Defense, build_defense

RESTRICTIONS = ("labels", "node-ids", "budget")  # the candidates that are no defenses


def candidate_defenses(*, lying: bool) -> list[str]:
    """Those that lie are tried only when named. Of those, the ones that judge keys come last."""
    built = {name: build_defense(name, {}) for name in DEFENSES}
    names = [name for name, each in built.items() if each.as_candidate(1) is not None and each.lies == lying]
    return sorted(names, key=lambda name: built[name].judges_keys == lying)


def default_candidates() -> list[str]:
    return [*candidate_defenses(lying=False), *RESTRICTIONS]


def all_candidates() -> list[str]:
    return [*default_candidates(), *candidate_defenses(lying=True)]


def allows_lies(options: AuditOptions) -> bool:
    """Whether a policy that gives false answers may be recommended.

    It may if such a candidate was named. So may the owner's own, if no honest defense is tried in its place.
    """
    if options.honest_only:
        return False
    return bool(_wanted(options, lying=True)) or not _wanted(options, lying=False)


def base_of(given: Policy, victim: VictimInfo, options: AuditOptions) -> Policy:
    """What the other candidates build on: labels, since no defense is stronger with probabilities."""
    if given.gives_probs(victim) and "labels" in options.candidates:
        return given.changed("labels only", output="labels")
    return given


def candidates_of(given: Policy, victim: VictimInfo, options: AuditOptions) -> list[Policy]:
    """All but those with a tracing defense or a budget, which depend on how these did."""
    return list({policy.name: policy for policy in _candidates(given, victim, options)}.values())


def traced(policy: Policy, options: AuditOptions) -> list[Policy]:
    """The policy with each wanted defense that leaves a trace in a copy."""
    names = [name for name in _wanted(options, lying=False) if build_defense(name, {}).traces]
    return [added for name in names if (added := _adding(policy, name, {}, dropped=()))]


def _candidates(given: Policy, victim: VictimInfo, options: AuditOptions) -> Iterator[Policy]:
    base = base_of(given, victim, options)
    if base is not given:
        yield base
    if given.defenses and options.candidates:
        yield given.with_defenses("no defenses", {})
    ids_can_go = "node-ids" in options.candidates and victim.nodes and given.settings["node_ids"]

    def with_defense(name: str, dropped: Sequence[str] = ()) -> Iterator[Policy]:
        defense = build_defense(name, {})
        start = base
        if defense.overrides("publish"):  # it coarsens numbers, so there must be some
            if not (given.gives_probs(victim) or victim.kind == "values"):
                return
            start = given
        if policy := _adding(
            start, name, defense.as_candidate(options.budget // options.keys) or {}, dropped
        ):
            yield policy
            # It learns to pass real data, and ids always are.
            if ids_can_go and not options.ids_in_use and flags_keys(defense):
                yield policy.changed("node ids off", node_ids=False)

    liars = [name for name, defense in zip(base.defenses, base.built_defenses, strict=True) if defense.lies]
    for name in [name for name in _wanted(options, lying=False) if not build_defense(name, {}).traces]:
        yield from with_defense(name, dropped=liars)
    if ids_can_go:
        yield base.changed("node ids off", node_ids=False)
    for name in _wanted(options, lying=True):
        yield from with_defense(name)


def _adding(base: Policy, name: str, settings: dict[str, object], dropped: Sequence[str]) -> Policy | None:
    """`base` without the `dropped` defenses, and with this one if it has room. None if nothing changes."""
    kept = {other: own for other, own in base.defenses.items() if other not in dropped}
    # A model has each defense once, and only one that flags keys.
    flagging = any(flags_keys(build_defense(*each)) for each in kept.items())
    if name in kept or (flagging and flags_keys(build_defense(name, settings))):
        if dropped:
            return base.with_defenses(f"without {listed(dropped, 'or')}", kept)
        return base.changed(f"{name} retuned") if name in kept and flagging else None
    words = [name]
    for setting, value in settings.items():
        words.append(f"{setting} {value:,}" if type(value) is int else f"{setting} {value}")
    if dropped:
        words.append(f"in place of {listed(dropped)}")
    return base.with_defenses(" ".join(words), kept | {name: settings})


def flags_keys(defense: Defense) -> bool:
    return defense.overrides("watch")


def _wanted(options: AuditOptions, *, lying: bool) -> list[str]:
    return [name for name in candidate_defenses(lying=lying) if name in options.candidates]
