"""`gmlaas audit`: check the options, measure the given policy and its candidates, and write the report."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from gmlaas.auditing.candidates import default_candidates
from gmlaas.auditing.judging.conclusions import gate_of, goal_of, recommend
from gmlaas.auditing.judging.gaps import standing_gaps
from gmlaas.auditing.measuring.measurer import Measurer
from gmlaas.auditing.measuring.measures import describe
from gmlaas.auditing.page import write_report
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.preparation import check, check_size, deployed
from gmlaas.auditing.procedure import Procedure
from gmlaas.auditing.report import AuditOptions, Report
from gmlaas.auditing.shipping import copy_model, fits_to_renew
from gmlaas.progress import Display
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.runner import PRELOAD
from gmlaas_attacker.runs.folder import versions
from gmlaas_server.defense_parts.storage import seed_warnings
from gmlaas_server.settings import load_settings
from gmlaas_shared.errors import BadSetting, one_line
from gmlaas_shared.storage.folders import contents, publish, require_free, scratch_folder

MODELS = "models"
MOST_JOBS = 8  # by default: each holds the model twice, and an attack's queries


def audit(
    model: Path | str,
    *,
    out: Path | str,
    config: Path | str | None = None,
    budget: int = 20_000,
    keys: int = 20,
    price: float = 1.0,
    max_fidelity: float | None = None,
    knowledge: str = "data-free",
    candidates: Sequence[str] | None = None,
    clients: str = "subgraphs",
    requests: int = 300,
    max_loss: float = 0.02,
    methods: Sequence[str] = (),
    pool: Path | str | None = None,
    seed: int = 0,
    jobs: int | None = None,
    quiet: bool = False,
    honest_only: bool = False,
) -> Report:
    """Attack the model in this folder under the policy in `config` and under candidates.

    The attacker has `budget` queries over `keys` keys, at `price` dollars per 1,000. `out` gets report.html,
    report.json, fidelity.svg and policy.toml. With `max_fidelity`, the report's `gate` says whether it held.
    The `candidates` are by default all that give no false answers.
    With `honest_only`, a candidate that gives false answers is measured but never recommended.
    """
    if max_fidelity and 1 < max_fidelity < 100:
        raise BadSetting(f"--max-fidelity is a share below 1: did you mean {max_fidelity / 100:g}?")
    knowledge, pool = knowledge.replace("-data", " data"), pool and str(pool)
    candidates = default_candidates() if candidates is None else candidates
    arguments = locals()
    try:
        options = AuditOptions.model_validate({name: arguments[name] for name in AuditOptions.model_fields})
    except ValidationError as error:
        raise BadSetting(f"bad audit option: {one_line(error)}") from None
    settings = load_settings(config)
    model, out = deployed(model, settings), Path(out)
    with scratch_folder(out) as folder:
        # The report may join the model, as in the demo.
        if [path.resolve() for path in contents(out)] != [model.resolve()]:
            require_free(out)
        report = _audit(model, Policy.given(settings), options, jobs, quiet, folder, out)
        write_report(report, folder)
        publish(folder, out)
    return report


def _audit(
    model: Path, given: Policy, options: AuditOptions, jobs: int | None, quiet: bool, folder: Path, out: Path
) -> Report:
    """Also writes policy.toml, and any model that it needs, into `folder`, which will become `out`."""
    began, victim = time.monotonic(), describe(model)
    check(model, victim, given, options, jobs)
    jobs, goal = jobs or min(_cores(), MOST_JOBS), goal_of(options, victim.majority_fidelity)
    with tempfile.TemporaryDirectory(prefix="gmlaas-") as temporary:
        copy = copy_model(model, Path(temporary, MODELS, model.name))
        with (
            closing(Display("audit", quiet, "steps")) as display,
            ProcessPool(jobs, [__name__, *PRELOAD]) as processes,
        ):
            measurer = Measurer(processes, copy, victim, options, display)
            procedure = Procedure(measurer, given, options, goal)
            results, control = procedure.run()
            chosen = procedure.policies[recommend(results, options, goal).name]
            if renewed := fits_to_renew(copy, given, chosen, measurer.fitted):
                (folder / MODELS).mkdir(mode=0o700)  # it holds the weights and the data
                measurer.renew_fits(copy_model(model, folder / MODELS / model.name), renewed)
    chosen.write(folder, out.resolve() / MODELS / model.name if renewed else model)
    warnings = list(seed_warnings(model, [n for n in given.defenses | chosen.defenses if n not in renewed]))
    for name in sorted(measurer.fitted & given.defenses.keys()):
        warnings.append(
            f"The model's folder has no fit of {name} for the given policy, so the audit made one."
        )
    return Report(
        created=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        versions=versions(),
        seconds=time.monotonic() - began,
        jobs=jobs,
        options=options.model_copy(update={"pool": options.pool and Path(options.pool).name}),
        model=victim,
        goal=goal,
        gate=gate_of(results[0], options),
        recommended=chosen.name,
        model_copied=bool(renewed),
        policies=results,
        control=control,
        warnings=[*warnings, *measurer.warnings, *procedure.warnings, *check_size(victim)],
        not_tested=[*measurer.gaps, *standing_gaps(model, victim, given, options, results)],
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
