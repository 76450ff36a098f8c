"""Released models and fitted defenses serve the answers that they served then."""

import numpy as np
import pytest

from gmlaas.trials.hosting import local_transport
from gmlaas_shared.datasets import load_dataset
from gmlaas_shared.query import Query

TASKS = ["node", "link", "graph"]
DEFENSES = ["adage", "decoy", "grad2", "meco", "misinformation", "reprogram", "reprogram-published"]
# tests/server/test_decoy.py has `decoy` on a node model, and the last test here has it on a graph model.
APART = [("node", "decoy"), ("graph", "decoy")]
FITS = [(task, defense) for task in TASKS for defense in DEFENSES if (task, defense) not in APART]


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


@pytest.mark.redis
def test_a_graph_models_decoy_keeps_its_true_and_its_false_answers(stored, expected, old_redis):
    """Its detector is fitted anew, and does not flag these few made-up graphs, so all are made outliers."""
    then, policy = expected["models"]["graph"], {"defense": ["decoy"], "redis": old_redis}
    (real, made_up), (true, false) = then["queries"], then["defended"]["decoy"]
    assert true == then["answers"][0] and false != then["answers"][1]
    assert_serves(stored / "graph", [real], [true], **policy)
    assert_serves(stored / "graph", [made_up], [false], defenses={"decoy": {"outliers": 1}}, **policy)
