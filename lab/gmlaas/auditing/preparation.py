"""Before the long work: which folder is audited, and whether the options can be met."""

import os
from collections.abc import Iterator
from pathlib import Path

from gmlaas.auditing.candidates import all_candidates
from gmlaas.auditing.measuring.suite import plans_against
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import AuditOptions, VictimInfo
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import build_attack
from gmlaas_server.settings import Settings
from gmlaas_shared.errors import BadSetting, Unsupported
from gmlaas_shared.models.folder import MANIFEST, model_name, read_info

FEW_ITEMS = 100


def deployed(model: Path | str, settings: Settings) -> Path:
    """The settings may serve a copy of this model, which then has the defenses that are really in use."""
    paths = [model, *settings.model]
    given, *served = (Path(os.path.abspath(path)) for path in paths)  # noqa: PTH100 (a link keeps its name)
    contents = read_info(given).sha256
    present = (path for path in served if path.name == given.name and (path / MANIFEST).is_file())
    return next((path for path in present if read_info(path).sha256 == contents), given)


def check(model: Path, victim: VictimInfo, given: Policy, options: AuditOptions, jobs: int | None) -> None:
    """Refuse now what would otherwise fail after minutes."""
    if jobs is not None and jobs < 1:
        raise BadSetting("bad audit option: jobs: it must be at least 1")
    if unknown := set(options.candidates) - set(all_candidates()):
        known = ", ".join(all_candidates())
        raise BadSetting(f"bad audit option: candidates: {min(unknown)!r} is none of {known}")
    model_name(model)
    if given.budget == 0:
        raise BadSetting("the given policy has a budget of 0, so it answers nobody")
    if options.clients == "ids" and not (victim.nodes and given.settings["node_ids"]):
        raise BadSetting(f"--clients ids: {victim.name} answers no ids under the given policy")
    if options.max_fidelity and options.max_fidelity <= victim.majority_fidelity:
        raise BadSetting(
            f"--max-fidelity {options.max_fidelity} cannot hold: with no query at all, always giving "
            f"the commonest answer has a fidelity of {victim.majority_fidelity:.3f}"
        )
    plans = plans_against(given, victim, options)  # which also builds every defense and attack
    if options.pool:
        foreign = next(plan for plan in plans if plan.knowledge == "foreign data")
        pool = pool_for(model, foreign.attack, options.pool)
        if pool is None or not (pool.foreign or (pool.graph.batch is not None and not pool.real)):
            raise BadSetting(f"--pool {options.pool} is the model's own data; name another dataset")
    elif "foreign data" in [options.knowledge, *(plan.knowledge for plan in plans)]:
        raise BadSetting("an attacker with foreign data needs a dataset: name it with --pool")
    for method in options.methods:
        if victim.task not in build_attack(method, {}).tasks:
            raise Unsupported(f"{method} does not attack {victim.task} models")
    if all(plan.knowledge != options.knowledge for plan in plans):
        raise Unsupported(f"no attack on {victim.task} models has the knowledge {options.knowledge!r}")


def check_size(victim: VictimInfo) -> Iterator[str]:
    if (items := victim.test_items) < FEW_ITEMS:
        yield (
            f"The test set has only {items} items, so each moves a fidelity by {100 / items:.1f} points. "
            "The best of many checkpoints is then partly luck."
        )
