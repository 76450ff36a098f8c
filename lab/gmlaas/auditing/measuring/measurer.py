"""Measuring policies on a private copy of the model, several jobs at a time and none twice."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from gmlaas.auditing.judging.conclusions import levels_of, price_of
from gmlaas.auditing.measuring import measures
from gmlaas.auditing.measuring.suite import PlannedAttack, plans_against
from gmlaas.auditing.policies import Defenses, Policy
from gmlaas.auditing.report import (
    AttackResult,
    AuditOptions,
    Clients,
    Gap,
    HonestResult,
    Listing,
    PolicyResult,
    VictimInfo,
)
from gmlaas.progress import Display
from gmlaas.trials.hosting import Deployment, hosted
from gmlaas.trials.processes import ProcessPool, as_finished
from gmlaas_server.defense_parts.storage import is_missing
from gmlaas_server.offline.defending import defend
from gmlaas_shared.errors import BadSetting, GmlaasError, Unsupported

Job = Callable[[], Any]
Honest = dict[Clients, HonestResult]


class Measurer:
    def __init__(
        self, processes: ProcessPool, model: Path, victim: VictimInfo, options: AuditOptions, display: Display
    ) -> None:
        self.fitted: set[str] = set()
        self.gaps: list[Gap] = []
        self.warnings: list[str] = []
        self._model, self.victim, self._options, self._display = model, victim, options, display
        self._processes = processes
        self._results: dict[bytes, Any] = {}  # by identity
        self._waiting: dict[bytes, tuple[str, Job]] = {}  # likewise, each with its name
        self._done = self._total = 0

    def measure(self, policies: Sequence[Policy]) -> list[PolicyResult]:
        """A candidate that cannot be served becomes a gap. For the given policy that is an error."""
        usable, honest = self._with_fits(policies), {}
        self._total += len(usable)
        for policy in usable:  # one at a time, since latency is measured
            job = partial(self._against, policy, measures.honest)
            (honest[policy.name],) = self._run({f"{policy.name}: honest clients": job}, counted=True)
        usable = [policy for policy in usable if self._keeps(policy, honest[policy.name])]
        plans = {p.name: plans_against(p, self.victim, self._options) for p in usable}
        for policy in usable:
            self._add_attacks(policy, plans[policy.name])
            if self.victim.task == "node" and policy.settings["node_ids"]:
                job = partial(self._against, policy, measures.listing)
                self._add(_identity(policy, None), f"{policy.name}: listing by id", job)
        self._run_waiting()
        return [self._policy_result(p, plans[p.name], self._evenly_timed(p, honest[p.name])) for p in usable]

    def trials(self, policy: Policy, plans: Sequence[PlannedAttack]) -> list[AttackResult]:
        self._add_attacks(policy, plans)
        self._run_waiting()
        trials = []
        for plan in plans:
            found = self._results[_identity(policy, plan)]
            if isinstance(found, GmlaasError):
                found = {"error": str(found)}
            if found["error"]:
                gap = Gap(what=f"{plan.name} against “{policy.name}”", why=f"It failed: {found['error']}")
                if gap not in self.gaps:
                    self.gaps.append(gap)
            about = {"name": plan.name, "method": plan.method, "settings": plan.settings}
            trials.append(AttackResult(**about, knowledge=plan.knowledge, **found))
        return trials

    def renew_fits(self, shipped: Path, defenses: Defenses) -> None:
        """Fit these into the folder `shipped`, with private seeds."""
        if errors := self._fit(shipped, defenses, seed=None):
            name, error = next(iter(errors.items()))
            raise Unsupported(f"{name} cannot be fitted for the recommended policy: {error}")

    def _add_attacks(self, policy: Policy, plans: Sequence[PlannedAttack]) -> None:
        for plan in plans:
            served = policy.changed("labels", output="labels") if plan.labels else policy
            job = partial(measures.attack, self._processes, self._deployed(served), plan, self._options)
            self._add(_identity(policy, plan), f"{policy.name}: {plan.name}", job)

    def _add(self, identity: bytes, name: str, job: Job) -> None:
        if identity not in self._results:
            self._waiting.setdefault(identity, (name, job))

    def _run_waiting(self) -> None:
        jobs, self._waiting = self._waiting, {}
        self._results |= zip(jobs, self._run(dict(jobs.values())), strict=True)

    def _evenly_timed(self, policy: Policy, honest: Honest) -> Honest:
        """Ids and budgets do not change how a request is answered, so such policies share one latency."""
        for way, own in honest.items():
            if own.served:
                key = _identity(policy.changed(way, node_ids=None, budget=None, way=way), None)
                times = self._results.setdefault(key, {"median_ms": own.median_ms, "p95_ms": own.p95_ms})
                honest[way] = own.model_copy(update=times)
        return honest

    def _with_fits(self, policies: Sequence[Policy]) -> list[Policy]:
        """Those whose defenses are fitted, or could be now."""
        wanted = {name: settings for policy in policies for name, settings in policy.defenses.items()}
        missing = {name: own for name, own in wanted.items() if is_missing(self._model, name, own)}
        # With the audit's public seed, so that it repeats. Such a fit is measured, but never shipped.
        errors = self._fit(self._model, missing, self._options.seed)
        failures = {name: Unsupported(f"{name} cannot be fitted: {error}") for name, error in errors.items()}
        self.fitted |= missing.keys() - failures.keys()
        self.warnings += [f"{failure}. The audit went on without it." for failure in failures.values()]
        return [p for p in policies if all(self._keeps(p, failures.get(name)) for name in p.defenses)]

    def _fit(self, model: Path, defenses: Defenses, seed: int | None) -> dict[str, GmlaasError]:
        """The errors of those that could not be fitted."""
        jobs: dict[str, Job] = {}
        for name, settings in defenses.items():
            fit = partial(defend, model, name, settings=settings, seed=seed, replace=True)
            title = f"fitting {name} privately" if seed is None else f"fitting {name}"
            jobs[title] = partial(self._processes.call, fit)
        results = zip(defenses, self._run(jobs), strict=True)
        return {name: result for name, result in results if isinstance(result, GmlaasError)}

    def _keeps(self, policy: Policy, result: object) -> bool:
        if not isinstance(result, GmlaasError):
            return True
        if not policy.changes:
            raise BadSetting(f"cannot serve the given policy: {result}")
        self.gaps.append(Gap(what=f"The candidate “{policy.name}”", why=str(result)))
        return False

    def _policy_result(self, policy: Policy, plans: Sequence[PlannedAttack], honest: Honest) -> PolicyResult:
        trials, listing, victim = self.trials(policy, plans), None, self.victim
        if victim.nodes and policy.settings["node_ids"]:
            if isinstance(found := self._results.get(_identity(policy, None), {}), GmlaasError):
                self.gaps.append(Gap(what=f"Listing under “{policy.name}”", why=f"It failed: {found}"))
                found = {}
            items = victim.nodes if victim.task == "node" else victim.nodes * (victim.nodes - 1) // 2
            listing = Listing(price=price_of(items, policy, self._options), **found)
        return PolicyResult(
            name=policy.name,
            settings=policy.shown,
            changes=list(policy.changes),
            levels=levels_of(trials, policy, self._options, victim.majority_fidelity),
            benign=honest,
            listing=listing,
            trials=trials,
            lies=policy.lies,
        )

    def _deployed(self, policy: Policy) -> Deployment:
        return Deployment(self._model, policy.settings, self._options.seed, waits=False)

    def _against(self, policy: Policy, measure: Callable[..., Any]) -> Any:
        with hosted(self._processes, self._deployed(policy)) as host:
            return self._processes.call(measure, host, self._model, self._options)

    def _run(self, jobs: Mapping[str, Job], counted: bool = False) -> list[Any]:
        """Each job's result, or its GmlaasError."""
        self._total += 0 if counted else len(jobs)
        futures = {self._processes.submit(job): name for name, job in jobs.items()}

        def show_progress() -> None:
            running = "; ".join(name for future, name in futures.items() if future.running())
            self._display.advance(self._done, self._total, running)

        for future in as_finished(futures, show_progress):
            self._done += 1
            self._display.say(f"[{self._done}/{self._total}] {futures[future]}{_brief(_result(future))}")
        return [_result(future) for future in futures]


def _identity(policy: Policy, plan: PlannedAttack | None) -> bytes:
    """Equal for runs that cannot differ: an attack that sends its own graphs does not notice `node_ids`."""
    if plan is None:
        return orjson.dumps(policy.settings, option=orjson.OPT_SORT_KEYS)
    settings = policy.settings | ({} if plan.by_id else {"node_ids": None})
    settings |= {"output": "labels"} if plan.labels else {}
    run = [settings, plan.method, plan.settings, plan.max_queries, plan.beyond, plan.within_pool]
    return orjson.dumps(run, option=orjson.OPT_SORT_KEYS)


def _result(future: Future[Any]) -> Any:
    return error if isinstance(error := future.exception(), GmlaasError) else future.result()


def _brief(result: Any) -> str:
    if isinstance(result, GmlaasError):
        return f" failed: {result}"
    if not isinstance(result, dict):
        return ""
    if result.get("error"):
        return f" failed: {result['error']}"
    return f" reached {result['fidelity']:.1%}" if "fidelity" in result else ""
