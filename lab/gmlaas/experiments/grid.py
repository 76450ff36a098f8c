"""From a study's grids to its cells. Methods, settings and policies are checked before anything runs."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from gmlaas.experiments.cell import Cell, Names, Record, fingerprint, read_records
from gmlaas.experiments.sources import source_revision
from gmlaas.experiments.study import Entry, Grid, Pools, Study, Tuned, Victim
from gmlaas_attacker.attacks import build_attack
from gmlaas_server.defenses import build_defense
from gmlaas_server.settings import exact_settings
from gmlaas_shared.datasets import revision
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.models.folder import read_info


def cells_of(study: Study, folder: Path) -> list[Cell]:
    records_of = cache(lambda results: read_records(folder / results))
    revision_of, cells = cache(revision), []
    for grid in study.grid:
        fields = {entry.method: type(build_attack(entry.method, {})).model_fields for entry in grid.attack}
        every_field = {name for known in fields.values() for name in known}
        if stray := (grid.sweep | grid.settings).keys() - every_field:
            raise BadSetting(f"{min(stray)} is a setting that no attack in its grid has")
        victims = _victims(grid, folder)
        for (dataset, victim), named_policy, entry in product(victims, grid.policy, grid.attack):
            policy = {name: value for name, value in named_policy.items() if name != "name"}
            defenses = [build_defense(*each) for each in exact_settings(**policy).active_defenses().items()]
            fitted = any(defense.needs_fit for defense in defenses)
            names = {"dataset": dataset, "victim": str(victim), "attack": entry.name or entry.method}
            inherited: dict[str, Any] = {}
            for tuned in grid.tuned:
                inherited |= _best(tuned, records_of(tuned.results), names | {"task": victim.task})
            if grid.same_arch:
                inherited["arch"] = victim.arch
            known = fields[entry.method]
            inherited = {name: value for name, value in (inherited | grid.settings).items() if name in known}
            names["policy"] = str(named_policy.get("name") or _describe(policy) or "no defense")
            pools = grid.pools.get(dataset, Pools())
            sources = [source for source in (dataset, pools.attacker, pools.defender) if source]
            attack = build_attack(entry.method, entry.settings)
            foreign = attack.knowledge == "foreign data"
            revisions = [*map(revision_of, sources), *map(source_revision, [attack, *defenses])]
            for swept, seed in product(_sweep(grid, entry, known), grid.seed):
                configured = build_attack(entry.method, inherited | entry.settings | swept)
                cell = Cell(
                    names=Names(**names, variant=_describe(swept)),
                    swept=swept,
                    dataset=dataset,
                    victim=victim.model_copy(update={"fold": seed}) if grid.folds else victim,
                    policy=policy,
                    method=entry.method,
                    settings=configured.model_dump(mode="json"),
                    budget=entry.budget or grid.budget,
                    seed=seed,
                    transport=grid.transport,
                    split=study.split,
                    curves=study.curves,
                    pool=pools.attacker if foreign else None,
                    defender_pool=pools.defender if fitted else None,
                    utility=study.utility or None,
                    keys=entry.keys if entry.keys > 1 else None,
                    revision="".join(revisions) or None,
                )
                cells.append(cell)
    return _distinct(cells)


def _victims(grid: Grid, folder: Path) -> Iterator[tuple[str, Victim]]:
    """Each with its dataset's name."""
    for dataset, victim in product(grid.dataset, grid.victim):
        if victim.folder is None:
            yield dataset, victim
            continue
        if victim.model_fields_set != {"folder"} or grid.folds or grid.same_arch:
            raise BadSetting("a victim's folder excludes its other keys, folds and same_arch")
        info = read_info(path := (folder / victim.folder).resolve())
        checksum = fingerprint(info.model_dump(exclude={"notes"}))
        own = Victim(folder=str(path), checksum=checksum).model_copy(update={"task": info.spec.task})
        yield info.notes.get("dataset", ""), own


def _sweep(grid: Grid, entry: Entry, known: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    combinations = list(product(*grid.sweep.values()))
    if grid.trials is not None and grid.trials < len(combinations):
        # A Latin hypercube: each value is tried about equally often, and every attack gets the same trials.
        shuffle = random.Random(0).sample
        columns = [
            shuffle((values * grid.trials)[: grid.trials], grid.trials) for values in grid.sweep.values()
        ]
        spares = shuffle(combinations, len(combinations))  # for repeats
        drawn = [*zip(*columns, strict=True), *spares]
        combinations = list({repr(each): each for each in drawn}.values())[: grid.trials]
    for shared, own in product(combinations, product(*entry.sweep.values())):
        applicable = {name: value for name, value in zip(grid.sweep, shared, strict=True) if name in known}
        yield applicable | dict(zip(entry.sweep, own, strict=True))


def _best(tuned: Tuned, records: list[Record], wanted: dict[str, str]) -> dict[str, Any]:
    """The swept settings with the highest mean fidelity."""
    scores, settings = defaultdict(list), {}
    for record in records:
        if record.cell.split != "val":
            raise BadSetting(f'{tuned.results} was scored on test data: tune with split = "val"')
        found = record.cell.names.model_dump() | {"task": record.cell.victim.task}
        if record.result and all(found[name] == wanted[name] for name in tuned.by):
            settings[key := fingerprint(record.cell.swept)] = record.cell.swept
            scores[key].append(record.result.fidelity)
    if not scores:
        raise BadSetting(
            f"{tuned.results} has no cell for {_describe({name: wanted[name] for name in tuned.by})}"
        )
    return settings[max(scores, key=lambda key: mean(scores[key]))]


def _distinct(cells: list[Cell]) -> list[Cell]:
    """Without repeats, which would count one seed twice."""
    seen: dict[tuple[Names, int, int], Cell] = {}
    for cell in cells:
        if seen.setdefault((cell.names, cell.budget, cell.seed), cell).id != cell.id:
            raise BadSetting(
                f"two different cells would share a table row ({cell}): give their attacks names"
            )
    return list(seen.values())


def _describe(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
