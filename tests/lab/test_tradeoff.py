"""Studies of defenses: several keys, refusals, and the plot of honest accuracy against fidelity."""

import re

import pytest

from gmlaas.experiments.execution import Storage, run_cell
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


def test_keys_add_budget_and_a_refusal_is_an_outcome(processes, tmp_path):
    (file := tmp_path / "study.toml").write_text(STUDY)
    study = read_study(file)
    refused, spread, diluted = records = [
        run_cell(processes, cell, Storage(tmp_path, None)) for cell in cells_of(study, tmp_path)
    ]
    assert "range" in refused.refused and refused.result is None and refused.error is None
    assert spread.result.queries == spread.result.server_queries == 240
    assert holds_real_data(diluted.cell) and not holds_real_data(spread.cell)
    assert strongest(groups_of(records)).cell == spread.cell

    write_report(study, records, tmp_path)
    assert "a defense refused" in (tmp_path / "summary.md").read_text("utf-8")
    matrix = (tmp_path / "matrix.tex").read_text("utf-8")
    assert re.search(r"defense & .*honest.* & .*boundary.*10,000.* & .*mimic.* & dilute \(4\)", matrix)
    figures = [spread.utility.accuracy, spread.result.best_fidelity, diluted.result.best_fidelity]
    assert " & {:.1f} & refused & {:.1f} & {:.1f} ".format(*(100 * each for each in figures)) in matrix
    assert (tmp_path / "tradeoff.png").read_bytes().startswith(b"\x89PNG")


FLAGGED = """
[[grid]]
transport = "local"
victim = { epochs = 5 }
attack = [{ method = "trident", budget = 60 }, { method = "mimic", budget = 60, settings.rows = 10 }]

[grid.policy]
defense = ["tests.lab.plugins:ShutsOut"]
defenses."tests.lab.plugins:ShutsOut".after = %d
"""


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("rows", [0, 30])
def test_a_study_scores_a_flagged_attack_and_says_so(processes, tmp_path, rows):
    (file := tmp_path / "study.toml").write_text(FLAGGED % rows)
    study = read_study(file)
    records = [run_cell(processes, cell, Storage(tmp_path, None)) for cell in cells_of(study, tmp_path)]
    assert [(record.result.status, record.error) for record in records] == [("flagged", None)] * 2
    assert all(bool(record.result.queries) == bool(rows) for record in records)
    write_report(study, records, tmp_path)
    assert "| seeds | flagged | fidelity |" in (tmp_path / "summary.md").read_text("utf-8")
    assert (tmp_path / "results.csv").read_text("utf-8").count(",flagged,") == 2
    assert (tmp_path / "matrix.tex").read_text("utf-8").count("dagger") == 3  # two cells and the caption
    assert (tmp_path / "fidelity.png").exists()
