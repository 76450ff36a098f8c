"""`gmlaas audit`: check the options, measure the given policy and its candidates, and write the report."""

import os
import shutil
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
from gmlaas.auditing.preparation import check, check_seed, check_size, deployed
from gmlaas.auditing.report import CANDIDATES, Options, Report
from gmlaas.auditing.study import Study
from gmlaas.auditing.workshop import Workshop
from gmlaas.progress import Display
from gmlaas_attacker.runfolder import versions
from gmlaas_server.settings import load_settings
from gmlaas_shared.errors import GmlaasError, one_line
from gmlaas_shared.folders import require_free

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
    candidates: Sequence[str] = CANDIDATES,
    clients: str = "subgraphs",
    requests: int = 300,
    max_loss: float = 0.02,
    methods: Sequence[str] = (),
    pool: Path | str | None = None,
    seed: int = 0,
    jobs: int | None = None,
    quiet: bool = False,
) -> Report:
    """Attack the model in this folder under the policy in `config` and under candidates. See docs/audit.md.

    The attacker has `budget` queries over `keys` keys, at `price` dollars per 1,000. `out` gets report.html,
    report.json, fidelity.svg and policy.toml. With `max_fidelity`, the report's `gate` says whether it held.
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
    # The report may join the model, as in the demo.
    if [path.resolve() for path in out.glob("*")] != [model.resolve()]:
        require_free(out)
    began, given, subject = time.monotonic(), Policy.given(settings), describe(model)
    check(model, subject, given, options, jobs)
    jobs, goal = jobs or min(_cores(), MOST_JOBS), goal_of(options, subject.majority_fidelity)
    with tempfile.TemporaryDirectory(prefix="gmlaas-") as folder:
        copy = shutil.copytree(model, Path(folder, "models", model.name))
        out.mkdir(parents=True, exist_ok=True)
        warnings = list(check_seed(copy, given))
        with (
            closing(Display("audit", quiet, "steps")) as display,
            closing(Workshop(copy, subject, options, jobs, display)) as workshop,
        ):
            study = Study(workshop, given, options, goal)
            outcomes, control = study.run()
        chosen = study.policies[recommend(outcomes, options, goal).name]
        if copied := bool(workshop.fitted & chosen.defenses.keys()):
            (out / "models").mkdir(mode=0o700)  # it holds the weights, and decoy's seed
            model = shutil.copytree(copy, out.resolve() / "models" / model.name)
    for name in workshop.fitted & given.defenses.keys():
        warnings.append(
            f"The model's folder has no fit of {name} for the given policy, so the audit made one."
        )
    chosen.write(out, model)
    report = Report(
        created=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        versions=versions(),
        seconds=time.monotonic() - began,
        jobs=jobs,
        options=options.model_copy(update={"pool": pool and Path(pool).name}),
        model=subject,
        goal=goal,
        gate=gate_of(outcomes[0], options),
        recommended=chosen.name,
        model_copied=copied,
        policies=outcomes,
        control=control,
        warnings=[*warnings, *study.warnings, *check_size(subject)],
        not_tested=[*workshop.gaps, *standing_gaps(subject, given, options)],
    )
    write_report(report, out)
    return report


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
