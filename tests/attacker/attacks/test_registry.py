"""What holds for every attack in the registry."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from gmlaas import GmlaasError
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker import attacks
from gmlaas_attacker.attacks import ATTACKS, Situation, build_attack
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_shared.models.folder import read_info

EVERY = {name: build_attack(name, {}) for name in ATTACKS}
UNDEFENDED = Situation(
    task="node",
    features=64,
    budget=5000,
    keys=5,
    queries_per_key=1000,
    checks_range=False,
    randomised=False,
    judges_keys=False,
    has_foreign_data=False,
)
DEFENDED = replace(
    UNDEFENDED, features=20, checks_range=True, randomised=True, judges_keys=True, has_foreign_data=True
)


def audited(situation):
    return {
        name + variant.suffix: build_attack(name, variant.settings)
        for name, attack in EVERY.items()
        for variant in attack.variants(situation)
    }


@pytest.mark.parametrize("method", EVERY)
def test_each_has_its_own_summary_and_describes_every_setting(method):
    attack = EVERY[method]
    assert attack.summary
    assert [name for name, other in EVERY.items() if other.summary == attack.summary] == [method]
    assert [name for name, field in type(attack).model_fields.items() if not field.description] == []


@pytest.mark.parametrize("task", ["node", "link", "graph"])
@pytest.mark.parametrize("situation", [UNDEFENDED, DEFENDED])
def test_variants_suit_the_task(situation, task):
    variants = audited(replace(situation, task=task))
    assert {"data-free", "real data"} <= {attack.knowledge for attack in variants.values()}
    for name, attack in variants.items():
        assert task in getattr(attack, "inner", attack).tasks, name


def test_defenses_bring_out_the_attacks_made_for_them():
    plain, defended = audited(UNDEFENDED).keys(), audited(DEFENDED).keys()
    assert plain - defended == {"boundary"}  # it leaves the card's range
    early = {"early boundary", "early mimic", "early forms-statistics"}
    assert defended - plain == {"vote", "near-copies", "forms-free", "knockoff", *early}


@pytest.mark.parametrize("method", EVERY)
def test_a_seed_fixes_the_surrogate(victim, graph_victim, run_locally, method):
    attack = EVERY[method]
    # A graph model's own data can stand in for foreign data.
    on_nodes = "node" in attack.tasks and attack.knowledge != "foreign data"
    target, budget = (victim, 61) if on_nodes else (graph_victim, 20)
    pool = None if attack.knowledge == "data-free" else target
    settings = {"epochs": 2} if method == "real-data" else {}
    folders = [run_locally(target, method, budget, settings, pool, seed)[2] for seed in (1, 1, 2)]
    first, again, other = (read_info(folder / "surrogate").sha256 for folder in folders)
    assert first == again != other


def test_no_family_imports_another():
    folder = Path(attacks.__file__).parent
    crossings = []
    for file in folder.rglob("*.py"):
        family = file.relative_to(folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{attacks.__name__}."):
                imported = node.module.split(".")[2]
                if imported not in (family, "base"):
                    crossings.append((family, imported))
    assert crossings == []


@pytest.mark.parametrize(
    ("method", "settings", "pool", "cause"),
    [
        ("magic", {}, False, "unknown attack 'magic'; choose from"),
        ("trident", {"alfa": 2}, False, "alfa: unknown name"),
        ("trident", {"lr": "nan"}, False, "lr"),
        ("trident", {"arch": "cnn"}, False, "unknown architecture"),
        ("trident", {"scale": 1e9}, False, "in magnitude"),
        ("trident", {}, True, "data-free"),
        ("real-data", {}, False, "--pool"),
    ],
)
def test_a_bad_plan_costs_nothing_and_leaves_no_folder(victim, tmp_path, method, settings, pool, cause):
    data, out = pool_for(victim, Active()) if pool else None, tmp_path / "run"
    with local_transport(victim) as transport:
        with pytest.raises(GmlaasError, match=cause):
            run_attack(transport, method=method, budget=50, out=out, settings=settings, pool=data)
        assert transport.usage().queries == 0 and not out.exists()
