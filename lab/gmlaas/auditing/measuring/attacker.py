"""Attacking policies: every planned attack once, and again with other seeds those that decide a figure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gmlaas.auditing.judging.figures import by_attack, deciding, goal_of
from gmlaas.auditing.measuring import measures
from gmlaas.auditing.measuring.jobs import Job, Jobs, key_of, result_of
from gmlaas.auditing.measuring.suite import PlannedAttack
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import MILESTONES, AttackResult, AuditOptions, VictimInfo
from gmlaas.trials.evaluation import usable
from gmlaas.trials.runner import Trial
from gmlaas.trials.shortcuts import Enough
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.models.folder import read_info

Plans = tuple[Policy, Sequence[PlannedAttack]]
LEAST_PATIENCE = 5000  # queries, since some attacks start slowly


class Attacker:
    def __init__(
        self, jobs: Jobs, model: Path, victim: VictimInfo, options: AuditOptions, scratch: Path
    ) -> None:
        self._jobs, self._model, self._victim, self._options = jobs, model, victim, options
        self._goal, self._info, self._scratch = goal_of(options, victim), read_info(model), scratch
        self._recorded: dict[bytes, tuple[Job, Path]] = {}

    def start(self, policy: Policy, plans: Sequence[PlannedAttack]) -> None:
        """The shortest first, so that there is soon something to say."""
        for plan in sorted(plans, key=lambda plan: plan.budget(self._options)):
            self._job(policy, plan, 0)

    def trials(self, batch: Sequence[Plans]) -> list[list[AttackResult]]:
        """For each policy. A repeated attack may lose its lead, and then the next is repeated."""
        repeated: list[set[str]] = [set() for _ in batch]
        while True:
            for policy, plans in batch:
                self.start(policy, plans)
            jobs = [self._jobs_of(*each, names) for each, names in zip(batch, repeated, strict=True)]
            found = [self._results(each) for each in jobs]
            leading = [self._deciding(policy, own) for (policy, _), own in zip(batch, found, strict=True)]
            if all(new <= old for new, old in zip(leading, repeated, strict=True)):
                return found
            repeated = [old | new for new, old in zip(leading, repeated, strict=True)]

    def _deciding(self, policy: Policy, trials: Sequence[AttackResult]) -> set[str]:
        """An attack that gets under halfway to a copy with no defense in its way decides nothing."""
        halfway = (self._victim.guessing + self._goal) / 2
        strong = {runs.name for runs in by_attack(trials, self._victim) if runs.result.balanced >= halfway}
        leaders = deciding(trials, self._victim, self._goal)
        hindered = any(not defense.traces for defense in policy.built_defenses)
        return leaders if hindered else leaders & strong

    def _jobs_of(
        self, policy: Policy, plans: Sequence[PlannedAttack], repeated: set[str]
    ) -> list[tuple[PlannedAttack, int, Job]]:
        runs = [
            (plan, run) for plan in plans for run in range(self._options.runs if plan.name in repeated else 1)
        ]
        return [(plan, run, self._job(policy, plan, run)) for plan, run in runs]

    def _results(self, jobs: Sequence[tuple[PlannedAttack, int, Job]]) -> list[AttackResult]:
        results = []
        for (plan, run, _), found in zip(jobs, self._jobs.results(job for *_, job in jobs), strict=True):
            about = {"name": plan.name, "method": plan.method, "settings": plan.settings}
            measured = {"error": str(found)} if isinstance(found, GmlaasError) else found
            results.append(
                AttackResult(**about, knowledge=plan.knowledge, seed=self._options.seed + run, **measured)
            )
        return results

    def _job(self, policy: Policy, plan: PlannedAttack, run: int) -> Job:
        options, served = self._options, Policy(policy.settings | plan.forgoes)
        # It may take an attack long to see through false answers.
        patience = math.inf if served.lies else max(LEAST_PATIENCE, options.budget / 4)
        trial = Trial(
            served.deployment(self._model, options.seed + run, options.device),
            method=plan.method,
            budget=plan.budget(options),
            settings=plan.settings,
            keys=options.keys,
            seed=options.seed + run,
            pool=options.pool if plan.knowledge == "foreign data" else None,
            within_pool=plan.within_pool,
            trace=any(defense.traces for defense in served.built_defenses),
            enough=Enough(self._goal, max(self._goal, *MILESTONES), patience),
        )
        name = f"{policy.name}: {plan.name}" + f", run {run + 1}" * (run > 0)
        # Defenses that can only refuse may let a run through that was made without them.
        # An upstream is spared the attempt.
        alike = key_of(_identity(served.with_defenses("", {}), plan, run))
        shares = not (served.alters or self._info.upstream)
        earlier = self._recorded.get(alike) if shares else None
        if shares and not earlier:
            trial = replace(trial, recording=self._scratch / f"{len(self._recorded)}.recording")
        job = self._jobs.add(
            _identity(served, plan, run), name, partial(self._attack, trial, earlier), self._brief
        )
        if trial.recording:
            self._recorded[alike] = job, trial.recording
        return job

    def _attack(self, trial: Trial, earlier: tuple[Job, Path] | None) -> measures.Found:
        if earlier:
            job, recording = earlier
            found = result_of(job)
            if isinstance(found, dict) and self._jobs.processes.call(measures.would_repeat, trial, recording):
                return found
        return measures.attack(self._jobs.processes, trial)

    def _brief(self, found: Mapping[str, Any]) -> str:
        if found["error"]:
            return f" failed: {found['error']}"
        scores = {point.queries: usable(point.balanced, self._info.spec) for point in found["checkpoints"]}
        first = next((queries for queries, score in scores.items() if score >= self._goal), None)
        copied = "" if first is None else f", and {self._goal:.0%} within {first:,} queries"
        return f" reached {max(scores.values()):.1%} at its best{copied}"


def _identity(policy: Policy, plan: PlannedAttack, run: int) -> object:
    """Equal for runs that cannot differ: an attack that sends its own graphs does not notice `node_ids`."""
    settings = policy.settings | ({} if plan.by_id else {"node_ids": None})
    return [settings, plan.method, plan.settings, plan.max_queries, plan.within_pool, run]
