"""Measuring policies on a private copy of the model: first what they cost honest clients, then attacks."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gmlaas.auditing.customers import serving
from gmlaas.auditing.judging.conclusions import harm_to, objection_to
from gmlaas.auditing.judging.figures import level_of, levels_of, price_of
from gmlaas.auditing.measuring import measures
from gmlaas.auditing.measuring.attacker import Attacker
from gmlaas.auditing.measuring.jobs import Job, Jobs
from gmlaas.auditing.measuring.suite import plans_against
from gmlaas.auditing.policies import Defenses, Policy
from gmlaas.auditing.report import AttackResult, AuditOptions, Gap, Listing, PolicyResult, VictimInfo
from gmlaas.trials.hosting import Deployment, hosted
from gmlaas_server.defense_parts.storage import is_missing, require_kind
from gmlaas_server.defenses import build_defense
from gmlaas_server.offline.defending import defend
from gmlaas_shared.errors import BadSetting, GmlaasError, Unsupported
from gmlaas_shared.query import Query


class Measurer:
    def __init__(
        self, jobs: Jobs, model: Path, victim: VictimInfo, options: AuditOptions, scratch: Path
    ) -> None:
        self.fitted: set[str] = set()
        self.gaps: list[Gap] = []
        self.warnings: list[str] = []
        self.victim, self.attacker = victim, Attacker(jobs, model, victim, options, scratch)
        self._jobs, self._model, self._options = jobs, model, options
        self._requests = scratch / "honest.requests"
        self._given: PolicyResult | None = None

    def given(self, policy: Policy, traffic: list[Query]) -> PolicyResult:
        """It comes first, and is attacked whatever it costs honest clients."""
        self._fitted([policy])
        self.attacker.start(policy, plans_against(policy, self.victim, self._options))
        arguments = self._requests, self._model, traffic, self._options
        (error,) = self._jobs.results([self._call("making honest clients", serving.prepare, *arguments)])
        if error:
            raise error
        (self._given,) = self.measure([policy])
        return self._given

    def tuned(self, candidates: Sequence[Policy]) -> list[Policy]:
        """Those that can be served, with their defenses set to spare the honest clients."""
        usable = self._fitted(candidates)
        pairs = [(policy, self._tuned(self._model, policy)) for policy in usable]
        return [policy.retuned(found) for policy, found in pairs if self._keeps(policy, found)]

    def measure(self, policies: Sequence[Policy]) -> list[PolicyResult]:
        """A candidate that fails honest clients is attacked only if it lies, for comparison."""
        jobs = [self._honest(policy) for policy in policies]
        served = {
            policy.name: found
            for policy, found in zip(policies, self._jobs.results(jobs), strict=True)
            if self._keeps(policy, found)
        }
        usable = [policy for policy in policies if policy.name in served]

        def is_ruled_out(policy: Policy) -> bool:
            if self._given is None or policy.lies:
                return False
            return bool(harm_to(served[policy.name].customers, self._given.customers, self._options.max_loss))

        batch = [(p, [] if is_ruled_out(p) else plans_against(p, self.victim, self._options)) for p in usable]
        for policy, plans in batch:
            if plans:
                self._listing(policy)
        trials = self.attacker.trials(batch)
        return [self._result(p, served[p.name], own) for p, own in zip(usable, trials, strict=True)]

    def trained_alone(self, labels: int) -> Job:
        name = f"training without the API, on up to {labels:,} labels"
        return self._call(name, measures.trained_alone, self._model, labels, self._options.seed)

    def ship(self, shipped: Path, policy: Policy, renewed: Defenses) -> Policy:
        """Fit these into the folder `shipped`, with private seeds. The new fits are tuned again."""
        for name, error in self._fit(shipped, renewed, seed=None).items():
            raise Unsupported(f"{name} cannot be fitted for the recommended policy: {error}")
        if not policy.changes:
            return policy
        found = self._tuned(shipped, policy)
        if isinstance(found, GmlaasError):
            raise found
        if found != policy.defenses:
            self.warnings.append(
                "To spare honest customers, policy.toml is less strict than the policy that was attacked. "
                "Audit it again to see what that costs."
            )
        return policy.retuned(found)

    def _result(self, policy: Policy, served: serving.Served, trials: list[AttackResult]) -> PolicyResult:
        victim, options = self.victim, self._options
        for trial in (trial for trial in trials if trial.error):
            self.gaps.append(
                Gap(what=f"{trial.name} against “{policy.name}”", why=f"It failed: {trial.error}")
            )
        levels = levels_of(trials, policy, options, victim)
        if self._given and not trials:
            levels = dict.fromkeys(self._given.levels, level_of([], policy, options, victim))
        result = PolicyResult(
            name=policy.name,
            settings=policy.shown,
            changes=list(policy.changes),
            levels=levels,
            benign=served.benign,
            customers=served.customers,
            listing=self._listed(policy) if trials else None,
            trials=trials,
            lies=policy.lies,
        )
        objection = objection_to(result, (self._given or result).customers, options)
        return result.model_copy(update={"objection": objection})

    def _honest(self, policy: Policy) -> Job:
        today = self._given.customers if self._given else None
        arguments = self._deployment(policy), self._requests, self._options, policy.lies, today
        return self._against(policy, "honest clients", serving.serve, *arguments)

    def _listing(self, policy: Policy) -> list[Job]:
        if self.victim.task != "node" or not policy.settings["node_ids"]:
            return []
        return [self._against(policy, "listing by id", measures.listing, self._model, self._options.keys)]

    def _listed(self, policy: Policy) -> Listing | None:
        if not (nodes := self.victim.nodes) or not policy.settings["node_ids"]:
            return None
        (found,) = self._jobs.results(self._listing(policy)) or [{}]
        if isinstance(found, GmlaasError):
            self.gaps.append(Gap(what=f"Listing under “{policy.name}”", why=f"It failed: {found}"))
            found = {}
        items = nodes if self.victim.task == "node" else nodes * (nodes - 1) // 2
        return Listing(price=price_of(items, policy, self._options), **found)

    def _tuned(self, model: Path, policy: Policy) -> Any:
        """The settings of its defenses, or a GmlaasError."""
        defenses = policy.defenses
        tunable = {n: own for n, own in defenses.items() if build_defense(n, own).overrides("tuned_to")}
        if not tunable:
            return defenses
        tune = partial(self._jobs.processes.call, serving.tuned, self._requests, model, tunable)
        job = self._jobs.add(["tune", str(model), tunable], f"tuning {', '.join(tunable)}", tune)
        (found,) = self._jobs.results([job])
        return found if isinstance(found, GmlaasError) else defenses | found

    def _fitted(self, policies: Sequence[Policy]) -> list[Policy]:
        """Those whose defenses suit the model, and are fitted or could be now."""
        wanted = {name: settings for policy in policies for name, settings in policy.defenses.items()}
        failures: dict[str, GmlaasError] = {}
        for name, settings in wanted.items():
            try:
                require_kind(self._model, name, build_defense(name, settings))
            except Unsupported as error:
                failures[name] = error
        missing = {
            n: own for n, own in wanted.items() if n not in failures and is_missing(self._model, n, own)
        }
        # With the audit's public seed, so that it repeats. Such a fit is measured, but never shipped.
        for name, cause in self._fit(self._model, missing, self._options.seed).items():
            failures[name] = Unsupported(f"{name} cannot be fitted: {cause}")
            self.warnings.append(f"{failures[name]}. The audit went on without it.")
        self.fitted |= missing.keys() - failures.keys()
        return [p for p in policies if all(self._keeps(p, failures.get(name)) for name in p.defenses)]

    def _fit(self, model: Path, defenses: Defenses, seed: int | None) -> dict[str, GmlaasError]:
        """The errors of those that could not be fitted."""
        fit = partial(defend, model, seed=seed, device=self._options.device, replace=True)
        jobs = [
            self._call(
                f"fitting {name}" + " privately" * (seed is None), partial(fit, name, settings=settings)
            )
            for name, settings in defenses.items()
        ]
        results = zip(defenses, self._jobs.results(jobs), strict=True)
        return {name: result for name, result in results if isinstance(result, GmlaasError)}

    def _keeps(self, policy: Policy, result: object) -> bool:
        """A candidate that cannot be served becomes a gap. For the given policy that is an error."""
        if not isinstance(result, GmlaasError):
            return True
        if not policy.changes:
            raise BadSetting(f"cannot serve the given policy: {result}")
        self.gaps.append(Gap(what=f"The candidate “{policy.name}”", why=str(result)))
        return False

    def _deployment(self, policy: Policy) -> Deployment:
        return policy.deployment(self._model, self._options.seed, self._options.device)

    def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Job:
        return self._jobs.add(name, name, partial(self._jobs.processes.call, function, *arguments))

    def _against(self, policy: Policy, name: str, measure: Callable[..., Any], *arguments: Any) -> Job:
        processes, deployment = self._jobs.processes, self._deployment(policy)

        def work() -> Any:
            with hosted(processes, deployment) as host:
                return processes.call(measure, host, *arguments)

        return self._jobs.add([name, policy.settings], f"{policy.name}: {name}", work)
