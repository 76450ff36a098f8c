"""The page of evidence."""

from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from gmlaas.verification.plan import Plan, tracer
from gmlaas.verification.verdicts import Outcome
from gmlaas_server.inference.identity import model_identity
from gmlaas_shared.storage.folders import write_file

TEMPLATES = Environment(
    loader=PackageLoader("gmlaas.verification"), autoescape=True, undefined=StrictUndefined
)
TEMPLATES.filters["p"] = "{:.2g}".format
TEMPLATES.filters["commas"] = "{:,}".format


def write_page(path: Path, suspect: str, victim: Path, plan: Plan, outcome: Outcome, level: float) -> None:
    """It may be shown to others, so it names only the keys that the test names, and holds no item."""
    named = [verdict for verdict in outcome.verdicts if verdict.trained_on]
    times = [probe.item.kept_at for probe in plan.probes if probe.item.kept_at]
    page = TEMPLATES.get_template("evidence.html.j2").render(
        suspect=suspect,
        victim=victim.absolute().name,
        identity=model_identity(victim).digest,
        level=level,
        today=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        days=[f"{datetime.fromtimestamp(end(times), UTC):%Y-%m-%d}" for end in (min, max) if times],
        verdicts=outcome.verdicts,
        named=named,
        explanations={name: tracer(name).explanation for name in outcome.defenses},
        renumbered=sum(own != other for own, other in enumerate(outcome.matched)),
        class_probes=len(plan.classes.queries),
    )
    write_file(path, page.encode(), private=True)
