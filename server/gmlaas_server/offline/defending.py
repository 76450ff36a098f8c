"""`gmlaas defend`: fitting a defense into a model's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gmlaas_server.defense_parts.storage import DefenseInfo, defense_path, require_kind, write_defense
from gmlaas_server.defenses import build_defense
from gmlaas_server.inference.predictor import load_predictor
from gmlaas_server.offline.seeds import private_seed, seeded
from gmlaas_shared.datasets import Dataset, load_dataset, revision
from gmlaas_shared.datasets.foreign import fit_features, overlap, shapes
from gmlaas_shared.errors import BadSetting
from gmlaas_shared.graphs.tensors import Graph
from gmlaas_shared.models.folder import read_info
from gmlaas_shared.storage.claims import claim
from gmlaas_shared.storage.folders import require_free


def defend(
    model: Path | str,
    defense: str,
    *,
    pool: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: str = "auto",
    replace: bool = False,
) -> DefenseInfo:
    """Fit `defense` to the victim in the folder `model`, whose own weights stay as they are.

    `pool` names a graph dataset from another distribution; without one, outliers are generated.
    Without a `seed`, a private one is drawn. Whoever knows it can repeat the fit.
    """
    model, built = Path(model), build_defense(defense, settings or {})
    if not built.needs_fit:
        raise BadSetting(f"{defense} needs no fitting: turn it on with `gmlaas serve --defense {defense}`")
    require_kind(model, defense, built)
    out = defense_path(model, defense)
    weights = read_info(model).sha256["weights"]
    seed = private_seed() if seed is None else seed
    with claim(out):
        if not replace:
            require_free(out, "fit it again with --replace")
        victim = load_predictor(model, device)
        outliers = None if pool is None else _outliers(pool, victim.data)
        with seeded(seed):
            state = built.fit(victim, outliers)
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise BadSetting(f"fitting {defense} diverged; is its learning rate too high?")
        info = DefenseInfo(
            name=defense,
            settings=built.model_dump(mode="json"),
            pool=None if pool is None else Path(pool).name,
            seed=seed,
            victim_sha256=weights,
        )
        return write_defense(out, info, state)


def _outliers(pool: str | Path, data: Dataset) -> Graph:
    if data.batch is None:
        raise BadSetting(f"a {data.task} model takes no --pool: its outliers are generated")
    other = load_dataset(pool, "graph")
    assert other.batch is not None
    x = fit_features(other.x, data.x.shape[1])
    graphs = other.with_fields(x=x).graph.to(data.x.device)
    own = shapes(data.graph)[torch.cat([data.train, data.val])]
    foreign = torch.isin(found := shapes(graphs), own, invert=True)
    # Such a pool would teach the defense to spoil real queries.
    named = not revision(pool) and overlap(other.name, data.name)  # two users' folders may share a name
    if named or torch.isin(own, found).float().mean() > 0.9 or not foreign.any():
        raise BadSetting(f"the pool {pool} holds the victim's own graphs; name another distribution")
    return graphs.take(foreign.nonzero().flatten())
