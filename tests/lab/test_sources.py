"""Nothing that was made with a plug-in's old source comes from a study's cache."""

import importlib
import sys

import pytest

import gmlaas
from gmlaas.experiments import sources
from gmlaas.experiments.grid import cells_of
from gmlaas.experiments.study import read_study

ATTACK = """
import torch
from own_constants import RATE
from gmlaas_attacker.attacks import Attack
from .near import SIZE

class Own(Attack):
    def run(self):
        import own_package.loose.late
"""
FILES = {
    "own_package/__init__.py": "",
    "own_package/attack.py": ATTACK,
    "own_package/near.py": "SIZE = 1",
    "own_package/loose/late.py": "import own_further",  # never imported, and in a folder with no __init__.py
    "own_further.py": "raise SystemExit",
    "own_constants.py": "RATE = 1",
}
DEFENSE = """
import torch
from gmlaas_server.defenses import Defense

class Own(Defense, frozen=True):
    def fit(self, victim, pool):
        from own_shift import SHIFT
        return {"shift": torch.tensor(SHIFT)}

    def attach(self, victim, state):
        self._shift = int(state["shift"])

    def filter(self, query, logits, context):
        return torch.tensor(logits).roll(self._shift, 1).numpy()
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        return tmp_path / name

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def study_of(write, attack):
    for name, text in FILES.items():
        write(name, text)
    return read_study(write("study.toml", f'[[grid]]\nattack = [{attack}, {{method = "trident"}}]'))


@pytest.mark.parametrize(
    "attack",
    ['{method = "own_package.attack:Own"}', '{method = "vote", settings.method = "own_package.attack:Own"}'],
    ids=["alone", "inside a built-in"],
)
def test_a_cell_changes_with_every_file_that_its_attack_imports(write, tmp_path, attack):
    study = study_of(write, attack)
    ids = [cells_of(study, tmp_path)[0].id]
    for name, text in FILES.items():
        write(name, text + "\n# edited")
        ids.append(cells_of(study, tmp_path)[0].id)
    assert len(set(ids)) == len(ids)
    write("own_package/unused.py", "")
    own, built_in = cells_of(study, tmp_path)
    assert own.id == ids[-1] and built_in.revision is None


def test_of_installed_libraries_only_the_plug_ins_own_package_counts(write, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LIBRARIES", [*sources.LIBRARIES, tmp_path])
    study = study_of(write, '{method = "own_package.attack:Own"}')
    before = cells_of(study, tmp_path)[0].id
    write("own_constants.py", "RATE = 2")
    assert cells_of(study, tmp_path)[0].id == before
    write("own_package/near.py", "SIZE = 2")
    assert cells_of(study, tmp_path)[0].id != before


def test_an_edited_defense_is_fitted_attacked_and_measured_again(write, victim, tmp_path):
    write("own_defense.py", DEFENSE)
    grid = f'victim.folder = "{victim}"\npolicy.defense = ["own_defense:Own"]\nattack.method = "random-graph"'
    study = write("study.toml", f'utility = true\n[[grid]]\n{grid}\nbudget = 24\ntransport = "local"')
    records = []
    for text in ("SHIFT = 0", "SHIFT = 0", "SHIFT = 1  # every label is wrong"):
        write("own_shift.py", text)
        records += gmlaas.experiment(study, out=tmp_path / "out")
    first, cached, edited = records
    assert cached == first and first.utility.agreement == 1
    assert edited.utility.agreement == 0 and edited.result.extraction_risk != first.result.extraction_risk
