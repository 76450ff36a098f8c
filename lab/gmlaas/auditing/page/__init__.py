"""A report as files. Nothing is measured here, so a stored report renders again in a moment."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from gmlaas.auditing import phrases
from gmlaas.auditing.page import wording
from gmlaas.auditing.page.charts import Axes
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.report import Report
from gmlaas_shared.storage.folders import read_manifest, write_file, write_json

REPORT = "report.json"
TEMPLATES = Environment(
    loader=PackageLoader("gmlaas.auditing.page"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["commas"] = "{:,}".format
for function in (phrases.percent, phrases.target, phrases.dollars, phrases.duration, phrases.counted):
    TEMPLATES.filters[function.__name__] = function


def read_report(folder: Path | str) -> Report:
    return read_manifest(Path(folder, REPORT), Report, "audit")


def write_report(report: Report, out: Path) -> None:
    document = {"format": report.format, "verdict": wording.verdict(report), **report.model_dump(mode="json")}
    write_json(out / REPORT, document)
    render(out)


def render(folder: Path | str) -> None:
    """Write report.html and fidelity.svg from the report.json in `folder`."""
    for name, text in rendered(read_report(folder)).items():
        write_file(Path(folder, name), text.encode())


def rendered(report: Report) -> dict[str, str]:
    names = {"report": report, "say": wording, "phrase": phrases, "axes": Axes(report.options.budget)}
    shown = [report.given, report.chosen] if report.chosen.changes else [report.given]
    names |= {"shown": shown, "toml": Policy(report.chosen.settings).toml()}
    return {
        name: TEMPLATES.get_template(f"{name}.j2").render(names) + "\n"
        for name in ("report.html", "fidelity.svg")
    }
