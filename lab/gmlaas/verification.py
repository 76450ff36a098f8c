"""`gmlaas verify`: whether a model was trained on the answers that `dawn` marked for a key."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.stats import mannwhitneyu

from gmlaas_server.defenses.dawn import Sample, marked, wrong_labels
from gmlaas_server.inference.identity import model_identity
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.metering.store import Store
from gmlaas_server.settings import exact_settings, load_settings
from gmlaas_server.stores.file import StoreFile
from gmlaas_server.stores.folder import store_paths
from gmlaas_server.stores.scopes import Served
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import BadFolder, BadSetting
from gmlaas_shared.models.folder import load_model, load_untrusted
from gmlaas_shared.query import Floats, Ints, Query

BATCH = 128  # stored items in one forward pass


class Comparison(BaseModel, frozen=True):
    """A suspect on one key's stored items."""

    marks: int
    controls: int
    marks_repeated: int  # those on which the suspect gives the keyed wrong label
    controls_repeated: int
    uncorrected_p: float


class Verdict(Comparison, frozen=True):
    id: str
    name: str
    p_value: float  # corrected for the number of keys (Bonferroni)
    trained_on: bool  # false means "not shown", never "shown not to be"


def verify(
    suspect: Path | str,
    victim: Path | str,
    *,
    redis: str | None = None,
    state_dir: Path | str | None = None,
    level: float = 0.01,
) -> list[Verdict]:
    """Test a model folder, or a run's surrogate, against each key with stored items; the likeliest first.

    The items are read from the server's `redis` or, if it had none, from its `state_dir`.
    `level` bounds the chance of naming any key whose answers played no part in the suspect's training.
    """
    if not 0 < level < 1:
        raise BadSetting(f"the level must lie between 0 and 1, not {level}")
    suspect, victim = Path(suspect), Path(victim)
    original = Predictor(load_model(victim), stored_dataset(victim))
    folder = run if (run := suspect / "surrogate").is_dir() else suspect
    suspected = Predictor(load_untrusted(folder), original.data)
    for name in ("task", "features", "classes"):
        if (own := getattr(suspected.network.spec, name)) != (wanted := getattr(original.network.spec, name)):
            raise BadSetting(f"{suspect} has {name} {own}, but {victim} has {wanted}")
    name = Path(os.path.abspath(victim)).name  # noqa: PTH100 (a link is served under its own name)
    model = Served(name, *model_identity(victim))
    found: dict[tuple[str, str], Comparison] = {}
    for store in _stores(redis, state_dir):
        found |= asyncio.run(_compare_keys(store, model, suspected, original))
    if not found:
        raise BadSetting(
            f"the store holds no marks of the model in {victim}: "
            "--victim must be the very model that was served with --defense dawn, not a retrained one"
        )
    verdicts = []
    for (key_id, name), comparison in found.items():
        p = min(1, comparison.uncorrected_p * len(found))
        verdicts.append(Verdict(**dict(comparison), id=key_id, name=name, p_value=p, trained_on=p <= level))
    return sorted(verdicts, key=lambda verdict: verdict.uncorrected_p)


def _stores(redis: str | None, state_dir: Path | str | None) -> Iterator[Store]:
    if redis:
        yield Store(exact_settings(redis=redis))
        return
    folder = load_settings(state_dir=state_dir).state_dir
    if not (paths := store_paths(folder)):
        raise BadFolder(f"{folder} holds no store: give the server's --state-dir, or its --redis")
    for path in paths:
        store = Store(exact_settings())
        with closing(StoreFile(path, read_only=True)) as file:  # its server may be running
            store.embedded.load(file)
        yield store


async def _compare_keys(
    store: Store, model: Served, suspect: Predictor, victim: Predictor
) -> dict[tuple[str, str], Comparison]:
    try:
        scope, found = await store.scope(model), {}
        for key in await store.reports():
            samples = distinct_samples(await store.records(key.id, scope, "dawn"))
            if samples := [sample for sample in samples if _fits(sample.query, victim)]:
                found[key.id, key.name] = compare(samples, suspect, victim)
        return found
    finally:
        await store.close()


def _fits(query: Query, victim: Predictor) -> bool:
    """A store from format 1 may hold the items of several models that had the same name."""
    task = "graph" if query.batch is not None else "link" if query.pairs is not None else "node"
    if task != victim.network.spec.task:
        return False
    if query.x is not None:
        return bool(query.x.shape[1] == victim.network.spec.features)
    return all(ids.max() < len(victim.data.x) for ids in query.arrays().values())


def distinct_samples(records: Sequence[bytes]) -> list[Sample]:
    """An item sent with several neighbourhoods was drawn once, so it must count once."""
    firsts: dict[float, Sample] = {}
    for sample in map(Sample.from_bytes, records):
        firsts.setdefault(float(sample.draws[0]), sample)
    return list(firsts.values())


def compare(samples: Sequence[Sample], suspect: Predictor, victim: Predictor) -> Comparison:
    """Whether the suspect leans to the keyed wrong label more on marks than on controls.

    A keyed coin split the items into the two. The ranks below never see it, so for a suspect that never saw
    it either, however bad, the marks hold a random set of ranks.
    """
    draws = np.stack([sample.draws for sample in samples])
    queries = [sample.query for sample in samples]
    suspected, true = _first_rows(suspect, queries), _first_rows(victim, queries)
    wrong, is_mark = wrong_labels(draws, true), marked(draws)
    ranks = np.lexsort([draws[:, 0], _leanings(suspected, true, wrong)]).argsort()  # another draw breaks ties
    marks, controls, repeated = ranks[is_mark], ranks[~is_mark], suspected.argmax(1) == wrong
    has_both = len(marks) and len(controls)
    return Comparison(
        marks=len(marks),
        controls=len(controls),
        marks_repeated=int(repeated[is_mark].sum()),
        controls_repeated=int(repeated[~is_mark].sum()),
        uncorrected_p=mannwhitneyu(marks, controls, alternative="greater").pvalue if has_both else 1,
    )


def _first_rows(model: Predictor, queries: list[Query]) -> Floats:
    rows = {i: model.logits(query)[0] for i, query in enumerate(queries) if query.x is None}
    others = [i for i in range(len(queries)) if i not in rows]
    size = BATCH if model.network.shares_batches else 1
    for start in range(0, len(others), size):
        group = [queries[i] for i in others[start : start + size]]
        firsts = np.cumsum([0, *(query.rows for query in group[:-1])])
        rows.update(zip(others[start : start + size], model.logits(Query.join(group))[firsts], strict=True))
    return np.stack([rows[i] for i in range(len(queries))])


def _leanings(suspected: Floats, true: Floats, wrong: Ints) -> NDArray[np.float64]:
    """The suspect's margin of the wrong label over the true one, less what the victim's margin predicts."""
    one_hot = np.eye(true.shape[1])
    contrast = one_hot[wrong] - one_hot[true.argmax(1)]
    margin, own = ((np.nan_to_num(logits) * contrast).sum(1) for logits in (suspected, true))
    known = np.column_stack([own, contrast, np.ones(len(own))])
    return np.asarray(margin - known @ np.linalg.lstsq(known, margin)[0])
