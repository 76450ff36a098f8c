import csv
import json
import shutil
import statistics
import sys

import pytest

import gmlaas
from gmlaas.experiments import tables
from gmlaas.experiments.bound import fit_bound
from gmlaas.experiments.grid import cells_of
from gmlaas.experiments.study import read_study
from gmlaas.experiments.summary import groups_of
from gmlaas_shared.models.folder import read_info

STUDY = """
split = "val"
at = [120]
reach = [0.01, 1.0]
bound = true

[[grid]]
victim = { epochs = 20 }
attack = { method = "trident", name = "=A|B_%", sweep = { lr = [1e-9, 0.01] } }
seed = [0, 1]
budget = 360
transport = "local"
"""
BROKEN = '[[grid]]\ndataset = "absent"\nattack = { method = "trident" }\n'


def write(folder, text, name="study.toml"):
    (folder / name).write_text(text)
    return folder / name


def scores(records):
    return [record.result.checkpoints for record in records]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, gmlaas.experiment(
        write(folder, STUDY.replace("[[grid]]", BROKEN + "[[grid]]")), out=folder / "out", jobs=2
    )


def test_a_failing_cell_is_reported_and_the_rest_run(finished):
    folder, (failed, *others) = finished
    assert "no dataset 'absent'" in failed.error and all(record.result for record in others)
    assert "no dataset 'absent'" in (folder / "out/summary.md").read_text()
    assert len(list((folder / "out/cache/victims").glob("digits-*"))) == 1


def test_tables_and_plots(finished):
    folder, records = finished
    with (folder / "out/results.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["attack"], last["seed"], float(last["fidelity"])) == (
        "'=A|B_%",
        "1",
        records[-1].result.fidelity,
    )
    assert json.loads(last["settings"])["alpha"] == 20 and "torch" in json.loads(last["versions"])

    best = [100 * record.result.fidelity for record in records[-2:]]
    figures = f"{statistics.mean(best):.1f} ± {statistics.stdev(best):.1f}"
    assert f"| 360 | 2 | {figures} |" in (summary := (folder / "out/summary.md").read_text())
    assert "=A\\|B" in summary and "not reached" in summary
    assert r"=A$|$B\_\% lr=0.01 & 360 & 2 & " in (folder / "out/summary.tex").read_text()
    assert {path.stem for path in (folder / "out").glob("*.png")} == {"fidelity", "accuracy", "bound"}


def test_the_fitted_bound_touches_the_points_from_below(finished):
    bound = fit_bound(groups_of(finished[1])[-1])
    assert (bound.risk - bound.at(bound.discrepancy)).min() == pytest.approx(0, abs=1e-6)


def test_a_restart_runs_only_what_is_missing(finished, cli):
    folder, _ = finished
    result = cli("experiment", folder / "study.toml", "--out", folder / "out")
    assert "1 cells to run, 4 already finished" in result.stderr
    assert result.returncode == 1 and "1 of 5 cells failed" in result.stderr


def test_earlier_results_stay_until_the_new_ones_are_written(finished, tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}

    def full(*arguments):
        raise OSError("No space left on device")

    out = shutil.copytree(finished[0] / "out", tmp_path / "out")
    before, study = files(), write(tmp_path, STUDY.replace("bound = true", "").replace("[0, 1]", "0"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(tables, "markdown", full)
        gmlaas.experiment(study, out=out)
    assert files() == before
    assert len(gmlaas.experiment(study, out=out)) == files()["records.jsonl"].count(b"\n") == 2
    assert files().keys() == before.keys() - {"bound.png"}


def test_http_and_dask_give_the_same_results(finished, tmp_path):
    from distributed import LocalCluster

    study = write(
        tmp_path, STUDY.replace('"local"', '"http"').replace("[1e-9, 0.01]", "0.01").replace("[0, 1]", "1")
    )
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        records = gmlaas.experiment(study, out=tmp_path / "out", dask=cluster.scheduler_address)
    assert scores(records) == scores(finished[1][-1:]) != scores(finished[1][-2:-1])
    assert records[0].result.traffic.bytes_sent > 0


def test_a_crashed_process_takes_no_other_cell_with_it(finished, tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text(
        "import os\nfrom gmlaas_attacker.attacks import Attack\n"
        "class Crash(Attack):\n    def run(self, oracle, budget, pool):\n        os._exit(9)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    attacks = '[{ method = "crashing:Crash" }, { method = "random-graph" }]'
    study = write(
        tmp_path, f'[[grid]]\nvictim.epochs = 20\nbudget = 12\ntransport = "local"\nattack = {attacks}'
    )
    crashed, after = gmlaas.experiment(study, out=tmp_path / "out", cache=finished[0] / "out/cache")
    assert "died with exit code 9" in crashed.error and after.result.queries == 12


def test_tuned_settings_come_from_the_best_validation_cell(finished, tmp_path):
    text = '[[grid]]\nattack = { method = "random-graph" }\ntuned = [{ results = "%s", by = ["dataset"] }]'
    (cell,) = cells_of(read_study(write(tmp_path, text % "out")), finished[0])
    assert cell.settings["lr"] == 0.01

    (tmp_path / "records.jsonl").write_text(
        (finished[0] / "out/records.jsonl").read_text().replace('"val"', '"test"')
    )
    with pytest.raises(gmlaas.GmlaasError, match="scored on test data"):
        cells_of(read_study(write(tmp_path, text % ".")), tmp_path)


def test_every_attack_gets_the_same_trials(tmp_path):
    attacks = '[{ method = "trident" }, { method = "stealgnn-3" }]'
    text = f"[[grid]]\nattack = {attacks}\ntrials = 4\nsweep = {{ alpha = [1, 2, 5, 20], hidden = [8, 16] }}"
    swept = [cell.swept for cell in cells_of(read_study(write(tmp_path, text)), tmp_path)]
    assert swept[:4] == swept[4:] and sorted(trial["alpha"] for trial in swept[:4]) == [1, 2, 5, 20]
    for trials in range(1, 11):
        sweep = "{ alpha = [1, 2, 5], hidden = [8, 16, 32] }"
        text = f'[[grid]]\nattack.method = "trident"\ntrials = {trials}\nsweep = {sweep}'
        assert len(cells_of(read_study(write(tmp_path, text)), tmp_path)) == min(trials, 9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[grid]", "line 1"),
        ("curves = false\nat = [5]\n[[grid]]\nattack.method = 'trident'", "need curves"),
        ("[[grid]]\nseeds = 1\nattack.method = 'trident'", "seeds: unknown name"),
        ("[[grid]]\nattack.method = 'magic'", "unknown attack"),
        ("[[grid]]\nattack.method = 'trident'\nsweep.alfa = [1, 2]", "no attack in its grid has"),
        ("[[grid]]\nattack.method = 'trident'\npolicy.rate = 'fast'", "rate"),
        (
            "[[grid]]\nattack = [{method = 'trident'}, {method = 'trident', settings.lr = 1}]",
            "share a table row",
        ),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(tmp_path, text, cause):
    with pytest.raises(gmlaas.GmlaasError, match=cause):
        gmlaas.experiment(write(tmp_path, text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_names_stay_text():
    assert tables.markdown([{"a": "<b>*x*\n_y"}]).splitlines()[-1] == r"| \<b\>\*x\* \_y |"
    assert r"\textbackslash{}input\{x\}" in tables.latex([{"a": r"\input{x}"}])


def test_edited_data_is_not_answered_from_the_cache(tmp_path):
    def victim_accuracy(out, label_of):
        (tmp_path / "shop").mkdir(exist_ok=True)
        rows = "".join(f"{i},{label_of(i)},{i % 2},{1 - i % 2}\n" for i in range(200))
        write(tmp_path / "shop", "id,label,a,b\n" + rows, "nodes.csv")
        write(tmp_path / "shop", "source,target\n0,2\n", "edges.csv")
        write(tmp_path / "shop", 'features = ["a", "b"]', "dataset.toml")  # which may copy the label
        study = f'[[grid]]\ndataset = "{tmp_path}/shop"\nattack = {{ method = "random-graph" }}\n'
        study = write(tmp_path, study + 'seed = 0\nbudget = 120\ntransport = "local"\n')
        (record,) = gmlaas.experiment(study, out=tmp_path / out, cache=tmp_path / "cache", jobs=1)
        return record.result.victim_accuracy

    assert victim_accuracy("learnable", lambda i: i % 2) == 1
    assert victim_accuracy("not", lambda i: i // 100) < 0.7


def test_other_code_of_gmlaas_runs_its_cells_again(finished, tmp_path, monkeypatch):
    out, asked = shutil.copytree(finished[0] / "out", tmp_path / "out"), []
    monkeypatch.setattr("gmlaas.experiments.own_revision", lambda: "edited")
    monkeypatch.setattr("gmlaas.experiments.run_cells", lambda cells, *_: asked.extend(cells) or sys.exit())
    with pytest.raises(SystemExit):
        gmlaas.experiment(write(tmp_path, STUDY), out=out)
    assert len(asked) == 4


def test_a_victim_can_be_a_folder(victim, tmp_path):
    study = f'[[grid]]\nvictim = {{ folder = "{victim}" }}\nattack = {{ method = "random-graph" }}\n'
    study = write(tmp_path, study + 'budget = 120\ntransport = "local"\n')
    (record,) = gmlaas.experiment(study, out=tmp_path / "out")
    assert record.result.victim_accuracy == pytest.approx(read_info(victim).notes["accuracy"])
    assert not (tmp_path / "out/cache/victims").exists()
