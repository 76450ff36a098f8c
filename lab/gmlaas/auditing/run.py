"""`gmlaas audit`: check the options, measure the given policy and its candidates, and write the report."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from gmlaas.auditing.conclusions import gate_of, goal_of, recommend
from gmlaas.auditing.gaps import standing_gaps
from gmlaas.auditing.measures import describe
from gmlaas.auditing.page import write_report
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.preparation import check, check_size, deployed
from gmlaas.auditing.report import DEFAULT_CANDIDATES, Options, Report
from gmlaas.auditing.shipping import copy_model, fits_to_renew, seed_warnings
from gmlaas.auditing.study import Study
from gmlaas.auditing.workshop import Workshop
from gmlaas.reporting.progress import Display
from gmlaas_attacker.runs.folder import versions
from gmlaas_server.settings import load_settings
from gmlaas_shared.errors import GmlaasError, one_line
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
    candidates: Sequence[str] = DEFAULT_CANDIDATES,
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
    """Attack the model in this folder under the policy in `config` and under candidates. See docs/audit.md.

    The attacker has `budget` queries over `keys` keys, at `price` dollars per 1,000. `out` gets report.html,
    report.json, fidelity.svg and policy.toml. With `max_fidelity`, the report's `gate` says whether it held.
    With `honest_only`, a candidate that gives false answers is measured but never recommended.
    """
    if max_fidelity and 1 < max_fidelity < 100:
        raise GmlaasError(f"--max-fidelity is a share below 1: did you mean {max_fidelity / 100:g}?")
    knowledge, pool = knowledge.replace("-data", " data"), pool and str(pool)
    arguments = locals()
    try:
        options = Options.model_validate({name: arguments[name] for name in Options.model_fields})
    except ValidationError as error:
        raise GmlaasError(f"bad audit option: {one_line(error)}") from None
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
    model: Path, given: Policy, options: Options, jobs: int | None, quiet: bool, folder: Path, out: Path
) -> Report:
    """Also writes policy.toml, and any model that it needs, into `folder`, which will become `out`."""
    began, subject = time.monotonic(), describe(model)
    check(model, subject, given, options, jobs)
    jobs, goal = jobs or min(_cores(), MOST_JOBS), goal_of(options, subject.majority_fidelity)
    with tempfile.TemporaryDirectory(prefix="gmlaas-") as temporary:
        copy = copy_model(model, Path(temporary, MODELS, model.name))
        with (
            closing(Display("audit", quiet, "steps")) as display,
            closing(Workshop(copy, subject, options, jobs, display)) as workshop,
        ):
            study = Study(workshop, given, options, goal)
            outcomes, control = study.run()
            chosen = study.policies[recommend(outcomes, options, goal).name]
            if renewed := fits_to_renew(copy, given, chosen, workshop.fitted):
                (folder / MODELS).mkdir(mode=0o700)  # it holds the weights and the data
                workshop.renew_fits(copy_model(model, folder / MODELS / model.name), renewed)
    chosen.write(folder, out.resolve() / MODELS / model.name if renewed else model)
    warnings = list(seed_warnings(model, [n for n in given.defenses | chosen.defenses if n not in renewed]))
    for name in sorted(workshop.fitted & given.defenses.keys()):
        warnings.append(
            f"The model's folder has no fit of {name} for the given policy, so the audit made one."
        )
    return Report(
        created=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        versions=versions(),
        seconds=time.monotonic() - began,
        jobs=jobs,
        options=options.model_copy(update={"pool": options.pool and Path(options.pool).name}),
        model=subject,
        goal=goal,
        gate=gate_of(outcomes[0], options),
        recommended=chosen.name,
        model_copied=bool(renewed),
        policies=outcomes,
        control=control,
        warnings=[*warnings, *workshop.warnings, *study.warnings, *check_size(subject)],
        not_tested=[*workshop.gaps, *standing_gaps(model, subject, given, options, outcomes)],
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
