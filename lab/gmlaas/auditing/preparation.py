"""Before the long work: which folder is audited, and whether the options can be met."""

import os
from pathlib import Path

from gmlaas.auditing.candidates import all_candidates, candidates_of, traced
from gmlaas.auditing.customers.simulated import LONGER, most_requests
from gmlaas.auditing.customers.traffic import read_traffic
from gmlaas.auditing.measuring.suite import plans_against, situation_of
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.procedure import HALVINGS
from gmlaas.auditing.report import AuditOptions, VictimInfo
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_server.inference.devices import pick_device
from gmlaas_server.settings import Settings
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import BadSetting, Unsupported
from gmlaas_shared.models.folder import MANIFEST, model_name, read_info
from gmlaas_shared.models.remote import WITNESS_ROWS
from gmlaas_shared.query import Query


def deployed(model: Path | str, settings: Settings) -> Path:
    """The settings may serve a copy of this model, which then has the defenses that are really in use."""
    paths = [model, *settings.model]
    given, *served = (Path(os.path.abspath(path)) for path in paths)  # noqa: PTH100 (a link keeps its name)
    contents = read_info(given).sha256
    present = (path for path in served if path.name == given.name and (path / MANIFEST).is_file())
    return next((path for path in present if read_info(path).sha256 == contents), given)


def check(model: Path, victim: VictimInfo, given: Policy, options: AuditOptions) -> None:
    """Refuse now what would otherwise fail after minutes."""
    pick_device(options.device)
    if unknown := set(options.candidates) - set(all_candidates()):
        known = ", ".join(all_candidates())
        raise BadSetting(f"bad audit option: candidates: {min(unknown)!r} is none of {known}")
    model_name(model)
    if given.budget == 0:
        raise BadSetting("the given policy has a budget of 0, so it answers nobody")
    if options.clients == "ids" and not (victim.nodes and given.settings["node_ids"]):
        raise BadSetting(f"--clients ids: {victim.name} answers no ids under the given policy")
    if options.max_fidelity and options.max_fidelity <= victim.guessing:
        raise BadSetting(
            f"--max-fidelity {options.max_fidelity} cannot hold: with no query at all, always giving "
            f"the commonest answer has a balanced fidelity of {victim.guessing:.3f}"
        )
    plans = plans_against(given, victim, options)  # which also builds every defense and attack
    if options.pool:
        foreign = next((plan for plan in plans if plan.knowledge == "foreign data"), None)
        if foreign is None:
            raise Unsupported(f"no attack on {victim.name} uses another dataset, so leave out --pool")
        pool = pool_for(model, foreign.attack, options.pool)
        if pool is None or not (pool.foreign or (pool.graph.batch is not None and not pool.real)):
            raise BadSetting(f"--pool {options.pool} is the model's own data; name another dataset")
    elif "foreign data" in [options.knowledge, *(plan.knowledge for plan in plans)]:
        raise BadSetting("an attacker with foreign data needs a dataset: name it with --pool")
    for method in options.methods:
        if victim.task not in (attack := build_attack(method, {})).tasks:
            raise Unsupported(f"{method} does not attack {victim.task} models")
        if not attack.suits(situation_of(given, victim, options)):
            raise Unsupported(f"{method} cannot take the inputs or the outputs of {victim.name}")
    if all(plan.knowledge != options.knowledge for plan in plans):
        raise Unsupported(f"no attack on {victim.name} has the knowledge {options.knowledge!r}")


def owners_traffic(model: Path, options: AuditOptions) -> list[Query]:
    """Read without loading the model, which may ask another server. Sizes are for each policy to judge."""
    if not options.traffic:
        return []
    spec, data = read_info(model).spec, stored_dataset(model)
    card = Card(
        **dict(spec),
        name=model.name,
        feature_range=data.feature_range,
        output="labels",
        hosted_nodes=0 if spec.task == "graph" else len(data.x),
        limits=Limits(max_rows=10**8, max_nodes=10**8, max_edges=10**8, max_body_bytes=10**8),
    )
    return read_traffic(Path(options.traffic), card)


def most_queries(victim: VictimInfo, given: Policy, options: AuditOptions, traffic: list[Query]) -> int:
    """That the audit has the model answer, if every attack were repeated and none stopped early."""
    honest = most_requests(options.requests) + sum(query.rows for query in traffic)

    def under(policy: Policy) -> int:
        plans = plans_against(policy, victim, options)
        return honest + options.runs * sum(plan.budget(options) + WITNESS_ROWS for plan in plans)

    known = [under(policy) for policy in (given, given.bare(), *candidates_of(given, victim, options))]
    later = len(traced(given, options)) + 2 * (HALVINGS + 1) * ("budget" in options.candidates)
    measured_again = 2 * LONGER * honest * (len(known) + later)
    return honest + measured_again + sum(known) + later * max(known)
