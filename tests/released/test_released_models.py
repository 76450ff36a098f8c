"""Released models and fitted defenses serve the answers that they served then."""

import numpy as np
import pytest

from gmlaas.trials.hosting import local_transport
from gmlaas_shared.datasets import load_dataset
from gmlaas_shared.query import Query

TASKS = ["node", "link", "graph"]
DEFENSES = ["adage", "decoy", "grad2", "meco", "misinformation", "reprogram", "reprogram-published"]
# tests/server/test_decoy.py has `decoy` on a node model.
FITS = [(task, defense) for task in TASKS for defense in DEFENSES if (task, defense) != ("node", "decoy")]


def assert_serves(model, queries, answers, **policy):
    with local_transport(model, output="probs", rate="off", secret="fixed", device="cpu", **policy) as api:
        for number, (query, probs) in enumerate(zip(queries, answers, strict=True)):
            arrays = {name: np.array(own, "f4" if name == "x" else "i8") for name, own in query.items()}
            answer, _ = api.send(Query(**arrays), str(number))
            np.testing.assert_allclose(answer.probs, probs, atol=1e-4, err_msg=f"query {number}")


@pytest.mark.parametrize("name", [*TASKS, "imported"])
def test_a_model_keeps_its_data_its_names_and_its_answers(stored, expected, name):
    then, data = expected["models"][name], load_dataset(stored / name)
    assert data.summary() == then["summary"]
    assert {kind: list(names) for kind, names in data.names().items()} == then["names"]
    assert_serves(stored / name, then["queries"], then["answers"])


@pytest.mark.redis
@pytest.mark.parametrize(("task", "defense"), FITS)
def test_a_fitted_defense_keeps_its_answers(stored, expected, old_redis, task, defense):
    """Only on a released store does a model keep its random draws: a new one keys them by its contents."""
    then = expected["models"][task]
    answers = then["defended"][defense]
    assert answers != then["answers"]
    assert_serves(stored / task, then["queries"], answers, defense=[defense], redis=old_redis)
