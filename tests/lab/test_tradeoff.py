"""Studies of defenses: several keys, refusals, and the plot of benign accuracy against fidelity."""

from gmlaas.experiments.execution import Site, run_cell
from gmlaas.experiments.grid import cells_of
from gmlaas.experiments.report import write_report
from gmlaas.experiments.study import read_study
from gmlaas.experiments.summary import groups_of
from gmlaas.experiments.tradeoff import holds_real_data, strongest

STUDY = """
utility = true
split = "val"

[[grid]]
transport = "local"
victim = { epochs = 20 }
policy = { defense = ["validate"], budget = 120 }
attack = [
    { method = "boundary" },
    { method = "mimic", keys = 2, settings = { rows = 10 } },
    { method = "dilute", budget = 4 },
]
"""


def test_keys_add_budget_and_a_refusal_is_an_outcome(tmp_path):
    (file := tmp_path / "study.toml").write_text(STUDY)
    study = read_study(file)
    refused, spread, diluted = records = [
        run_cell(cell, Site(tmp_path, None)) for cell in cells_of(study, tmp_path)
    ]
    assert "range" in refused.refused and refused.result is None and refused.error is None
    assert spread.result.queries == spread.result.server_queries == 240
    assert holds_real_data(diluted.cell) and not holds_real_data(spread.cell)
    assert strongest(groups_of(records)).cell == spread.cell

    write_report(study, records, tmp_path)
    assert "a defense refused" in (tmp_path / "summary.md").read_text("utf-8")
    assert (tmp_path / "tradeoff.png").read_bytes().startswith(b"\x89PNG")
