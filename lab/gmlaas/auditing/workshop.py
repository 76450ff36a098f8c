"""Measuring policies on a private copy of the model, several jobs at a time and none twice."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from gmlaas.auditing import measures
from gmlaas.auditing.conclusions import levels_of, price_of
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import Benign, Clients, Gap, Listing, Options, Outcome, Subject, Trial
from gmlaas.auditing.serving import serve_policy
from gmlaas.auditing.shipping import renew
from gmlaas.auditing.suite import Plan, plans_against
from gmlaas.reporting.progress import Display
from gmlaas.trials.processes import POLL_SECONDS, Processes
from gmlaas_attacker.attacks import ATTACKS
from gmlaas_server.defense_parts.storage import is_missing
from gmlaas_server.defenses import DEFENSES
from gmlaas_server.offline.defending import defend
from gmlaas_shared.errors import GmlaasError

Jobs = dict[bytes, tuple[str, Callable[[], Any]]]  # by identity, each with its name
PRELOAD = [__name__, *(target.partition(":")[0] for target in (ATTACKS | DEFENSES).values())]


class Workshop:
    def __init__(self, model: Path, subject: Subject, options: Options, jobs: int, display: Display) -> None:
        self.fitted: set[str] = set()
        self.gaps: list[Gap] = []
        self.warnings: list[str] = []
        self._model, self.subject, self._options, self._display = model, subject, options, display
        self._processes, self._threads = Processes(PRELOAD), ThreadPoolExecutor(jobs)
        self._results: dict[bytes, Any] = {}  # by identity
        self._done = self._total = 0

    def close(self) -> None:
        self._processes.close()
        self._threads.shutdown(cancel_futures=True)

    def measure(self, policies: Sequence[Policy]) -> list[Outcome]:
        """A candidate that cannot be served becomes a gap. For the given policy that is an error."""
        usable, benign = self._fit(policies), {}
        self._total += len(usable)
        for policy in usable:  # one at a time, since latency is measured
            job = partial(self._against, policy, measures.benign, self._options)
            (benign[policy.name],) = self._run({f"{policy.name}: benign clients": job}, counted=True)
        usable = [policy for policy in usable if self._keeps(policy, benign[policy.name])]
        plans = {p.name: plans_against(p, self.subject, self._options) for p in usable}
        jobs: Jobs = {}
        for policy in usable:
            jobs |= {k: job for k, job in self._attacks(policy, plans[policy.name]).items() if k not in jobs}
            if self.subject.task == "node" and policy.settings["node_ids"]:
                job = partial(self._against, policy, measures.listing, self._options)
                jobs[_identity(policy, None)] = f"{policy.name}: listing by id", job
        self._finish(jobs)
        return [self._outcome(p, plans[p.name], self._evenly_timed(p, benign[p.name])) for p in usable]

    def trials(self, policy: Policy, plans: Sequence[Plan]) -> list[Trial]:
        self._finish(self._attacks(policy, plans))
        trials = []
        for plan in plans:
            if isinstance(found := self._results[_identity(policy, plan)], GmlaasError):
                gap = Gap(what=f"{plan.name} against “{policy.name}”", why=f"It failed: {found}")
                if gap not in self.gaps:
                    self.gaps.append(gap)
                found = {"error": str(found)}
            about = {"name": plan.name, "method": plan.method, "settings": plan.settings}
            trials.append(Trial(**about, knowledge=plan.knowledge, **found))
        return trials

    def renew_fits(self, shipped: Path, names: Sequence[str]) -> None:
        """Fit these defenses into the folder `shipped`, with private seeds."""
        jobs = {
            f"fitting {name} privately": partial(self._call, renew, shipped, self._model, name)
            for name in names
        }
        for name, result in zip(names, self._run(jobs), strict=True):
            if isinstance(result, GmlaasError):
                raise GmlaasError(f"{name} cannot be fitted for the recommended policy: {result}")

    def _attacks(self, policy: Policy, plans: Sequence[Plan]) -> Jobs:
        jobs: Jobs = {}
        for plan in plans:
            if (key := _identity(policy, plan)) not in self._results:
                served = policy.changed("labels", output="labels") if plan.labels else policy
                job = partial(self._against, served, measures.attack, plan, self._options)
                jobs.setdefault(key, (f"{policy.name}: {plan.name}", job))
        return jobs

    def _finish(self, jobs: Jobs) -> None:
        self._results |= zip(jobs, self._run(dict(jobs.values())), strict=True)

    def _evenly_timed(self, policy: Policy, benign: dict[Clients, Benign]) -> dict[Clients, Benign]:
        """Ids and budgets do not change how a request is answered, so such policies share one latency."""
        for way, own in benign.items():
            if own.served:
                key = _identity(policy.changed(way, node_ids=None, budget=None, way=way), None)
                times = self._results.setdefault(key, {"median_ms": own.median_ms, "p95_ms": own.p95_ms})
                benign[way] = own.model_copy(update=times)
        return benign

    def _fit(self, policies: Sequence[Policy]) -> list[Policy]:
        wanted = {name: settings for policy in policies for name, settings in policy.defenses.items()}
        missing = [name for name, settings in wanted.items() if is_missing(self._model, name, settings)]
        jobs = {
            f"fitting {name}": partial(self._call, _fit, self._model, name, wanted[name], self._options.seed)
            for name in missing
        }
        failures = {
            name: GmlaasError(f"{name} cannot be fitted: {result}")
            for name, result in zip(missing, self._run(jobs), strict=True)
            if isinstance(result, GmlaasError)
        }
        self.fitted |= {*missing} - failures.keys()
        self.warnings += [f"{failure}. The audit went on without it." for failure in failures.values()]
        return [p for p in policies if all(self._keeps(p, failures.get(name)) for name in p.defenses)]

    def _keeps(self, policy: Policy, result: object) -> bool:
        if not isinstance(result, GmlaasError):
            return True
        if not policy.changes:
            raise GmlaasError(f"cannot serve the given policy: {result}")
        self.gaps.append(Gap(what=f"The candidate “{policy.name}”", why=str(result)))
        return False

    def _outcome(self, policy: Policy, plans: Sequence[Plan], benign: Any) -> Outcome:
        trials, listing, subject = self.trials(policy, plans), None, self.subject
        if subject.nodes and policy.settings["node_ids"]:
            if isinstance(found := self._results.get(_identity(policy, None), {}), GmlaasError):
                self.gaps.append(Gap(what=f"Listing under “{policy.name}”", why=f"It failed: {found}"))
                found = {}
            items = subject.nodes if subject.task == "node" else subject.nodes * (subject.nodes - 1) // 2
            listing = Listing(price=price_of(items, policy, self._options), **found)
        return Outcome(
            name=policy.name,
            settings=policy.shown,
            changes=list(policy.changes),
            levels=levels_of(trials, policy, self._options, subject.majority_fidelity),
            benign=benign,
            listing=listing,
            trials=trials,
            lies=policy.lies,
        )

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._processes.call(measures.on_one_core, function, *arguments)

    def _against(self, policy: Policy, measure: Callable[..., Any], *arguments: Any) -> Any:
        with (
            tempfile.TemporaryDirectory(dir=self._model.parent.parent) as folder,
            self._processes.start(
                serve_policy, policy, self._model, Path(folder), self._options.seed
            ) as server,
        ):
            return self._call(measure, server, self._model, *arguments)

    def _run(self, jobs: Mapping[str, Callable[[], Any]], counted: bool = False) -> list[Any]:
        """Each job's result, or its GmlaasError."""
        self._total += 0 if counted else len(jobs)
        futures = {self._threads.submit(job): name for name, job in jobs.items()}
        waiting = set(futures)
        while waiting:
            running = "; ".join(name for future, name in futures.items() if future.running())
            self._display.advance(self._done, self._total, running)
            done, waiting = wait(waiting, POLL_SECONDS, FIRST_COMPLETED)
            for future in done:
                self._done += 1
                self._display.say(f"[{self._done}/{self._total}] {futures[future]}{_brief(_result(future))}")
        return [_result(future) for future in futures]


def _fit(model: Path, name: str, settings: dict[str, Any], seed: int) -> None:
    # With the audit's public seed, so that it repeats. Such a fit is measured, but never shipped.
    defend(model, name, settings=settings, seed=seed, replace=True)


def _identity(policy: Policy, plan: Plan | None) -> bytes:
    """Equal for runs that cannot differ: an attack that sends its own graphs does not notice `node_ids`."""
    if plan is None:
        return orjson.dumps(policy.settings, option=orjson.OPT_SORT_KEYS)
    settings = policy.settings | ({} if plan.by_id else {"node_ids": None})
    settings |= {"output": "labels"} if plan.labels else {}
    run = [settings, plan.method, plan.settings, plan.most, plan.beyond]
    return orjson.dumps(run, option=orjson.OPT_SORT_KEYS)


def _result(future: Future[Any]) -> Any:
    return error if isinstance(error := future.exception(), GmlaasError) else future.result()


def _brief(result: Any) -> str:
    if isinstance(result, GmlaasError):
        return f" failed: {result}"
    return f" reached {result['fidelity']:.1%}" if result and "fidelity" in result else ""
