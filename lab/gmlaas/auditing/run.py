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
from gmlaas.auditing.judging.conclusions import gate_of
from gmlaas.auditing.judging.figures import goal_of, priced_copies
from gmlaas.auditing.judging.gaps import standing_gaps, standing_warnings
from gmlaas.auditing.measuring.jobs import Jobs
from gmlaas.auditing.measuring.measurer import Measurer
from gmlaas.auditing.measuring.measures import describe
from gmlaas.auditing.page import write_report
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.preparation import check, deployed, most_queries, owners_traffic
from gmlaas.auditing.procedure import Procedure
from gmlaas.auditing.report import AuditOptions, Checkpoint, Report, Worth
from gmlaas.auditing.shipping import copy_model, fits_to_renew
from gmlaas.progress import Display
from gmlaas.trials.hosting import own_device
from gmlaas.trials.processes import ProcessPool
from gmlaas.trials.runner import PRELOAD
from gmlaas_attacker.runs.folder import versions
from gmlaas_server.defense_parts.storage import seed_warnings
from gmlaas_server.settings import load_settings
from gmlaas_shared.errors import BadSetting, one_line
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.storage.folders import contents, publish, require_free, scratch_folder

MODELS = "models"
MOST_JOBS = 8  # by default: each holds the model twice, and an attack's queries
GPU_JOBS = 2  # by default, as each opens a context


def audit(
    model: Path | str,
    *,
    out: Path | str,
    config: Path | str | None = None,
    traffic: Path | str | None = None,
    budget: int = 20_000,
    keys: int = 20,
    price: float = 1.0,
    max_fidelity: float | None = None,
    knowledge: str = "data-free",
    candidates: Sequence[str] | None = None,
    clients: str | None = None,
    requests: int = 300,
    max_loss: float = 0.02,
    methods: Sequence[str] = (),
    pool: Path | str | None = None,
    runs: int = 3,
    seed: int = 0,
    jobs: int | None = None,
    device: str | None = None,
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
    settings = load_settings(config)
    # Unless the owner says or shows that nobody asks by id, taking ids away would cut somebody off.
    ids_in_use = clients == "ids" or (settings.node_ids and clients is None and traffic is None)
    knowledge, clients, device = (
        knowledge.replace("-data", " data"),
        clients or "subgraphs",
        own_device(device),
    )
    pool, traffic = pool and str(pool), traffic and str(traffic)
    candidates = default_candidates() if candidates is None else candidates
    arguments = locals()
    try:
        options = AuditOptions.model_validate({name: arguments[name] for name in AuditOptions.model_fields})
    except ValidationError as error:
        raise BadSetting(f"bad audit option: {one_line(error)}") from None
    if jobs is not None and jobs < 1:
        raise BadSetting("bad audit option: jobs: it must be at least 1")
    jobs = jobs or min(_cores(), MOST_JOBS if device == "cpu" else GPU_JOBS)
    model, out = deployed(model, settings), Path(out)
    with scratch_folder(out) as folder, closing(Display("audit", quiet, "steps")) as display:
        # The report may join the model, as in the demo.
        if [path.resolve() for path in contents(out)] != [model.resolve()]:
            require_free(out)
        report = _audit(model, Policy.given(settings), options, jobs, display, folder, out)
        write_report(report, folder)
        publish(folder, out)
    return report


def _audit(
    model: Path, given: Policy, options: AuditOptions, at_once: int, display: Display, folder: Path, out: Path
) -> Report:
    """Also writes policy.toml, and any model that it needs, into `folder`, which will become `out`."""
    began, traffic = time.monotonic(), owners_traffic(model, options)
    victim = describe(model)
    check(model, victim, given, options)
    if read_info(model).upstream:
        most = most_queries(victim, given, options, traffic)
        display.say(f"This audit sends at most {most:,} queries upstream. --budget and --runs lower that.")
    goal = goal_of(options, victim)
    with (
        tempfile.TemporaryDirectory(prefix="gmlaas-") as scratch,
        ProcessPool(at_once, [__name__, *PRELOAD]) as processes,
    ):
        copy, jobs = copy_model(model, Path(scratch, MODELS, model.name)), Jobs(processes, display)
        measurer = Measurer(jobs, copy, victim, options, Path(scratch))
        procedure = Procedure(measurer, given, options)
        today = procedure.measure_given(traffic)
        copies = priced_copies(today.levels, goal)
        trainings = [measurer.trained_alone(step.queries) for step in copies.values()]
        chosen = procedure.measure_candidates()
        trained = jobs.results(trainings)
        if renewed := fits_to_renew(copy, given, chosen, measurer.fitted):
            (folder / MODELS).mkdir(mode=0o700)  # it holds the weights and the data
            chosen = measurer.ship(copy_model(model, folder / MODELS / model.name), chosen, renewed)
    chosen.write(folder, out.resolve() / MODELS / model.name if renewed else model)
    results = procedure.results
    results[chosen.name] = results[chosen.name].model_copy(update={"settings": chosen.shown})
    warnings = list(seed_warnings(model, [n for n in given.defenses | chosen.defenses if n not in renewed]))
    for name in sorted(measurer.fitted & given.defenses.keys()):
        warnings.append(
            f"The model's folder has no fit of {name} for the given policy, so the audit made one."
        )
    files = {name: Path(path).name for name in ("pool", "traffic") if (path := getattr(options, name))}
    return Report(
        created=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        versions=versions(),
        seconds=time.monotonic() - began,
        jobs=at_once,
        options=options.model_copy(update=files),
        model=victim,
        goal=goal,
        gate=gate_of(today, options),
        recommended=chosen.name,
        model_copied=bool(renewed),
        policies=[*results.values()],
        control=procedure.control,
        worth=[
            Worth(knowledge=name, stolen=copies[name], trained=alone)
            for name, alone in zip(copies, trained, strict=True)
            if isinstance(alone, Checkpoint)
        ],
        warnings=[*warnings, *measurer.warnings, *standing_warnings(victim, today)],
        not_tested=[*measurer.gaps, *standing_gaps(model, victim, given, options, [*results.values()])],
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
