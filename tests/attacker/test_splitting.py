from contextlib import closing

import numpy as np
import pytest

from gmlaas.trials.hosting import local_transport
from gmlaas_attacker.runs.journal import Journal
from gmlaas_attacker.runs.journalled import JournalledOracle
from gmlaas_attacker.transports.splitting import split_to_limits
from gmlaas_shared.card import Limits
from gmlaas_shared.errors import BudgetSpent, TooLarge
from gmlaas_shared.protocol import codec
from gmlaas_shared.query import Query

RANDOM = np.random.default_rng(0)
X = RANDOM.random((60, 64), "f4")
PAIRED = RANDOM.permutation(60).reshape(2, 30)
EDGES = np.hstack([PAIRED, PAIRED[::-1]])
ROOMY = {"max_rows": 99, "max_nodes": 99, "max_edges": 99, "max_body_bytes": 10**6}


@pytest.mark.parametrize("policy", [{"burst": 7, "rate": "99999/s"}, {"max_nodes": 7}, {"max_edges": 5}])
@pytest.mark.parametrize(
    "query", [Query(X, EDGES), Query(nodes=np.arange(50)), Query(X, EDGES, pairs=PAIRED), Query(pairs=PAIRED)]
)
def test_split_queries_get_the_same_answers_for_the_same_price(victim, link_victim, tmp_path, query, policy):
    model = victim if query.pairs is None else link_victim
    with local_transport(model, output="probs") as roomy:
        expected = roomy.send(query, "whole")[0]
    Journal.create(tmp_path / "j")
    with (
        local_transport(model, output="probs", **policy) as tight,
        closing(Journal(tmp_path / "j")) as journal,
    ):
        oracle = JournalledOracle(tight, journal, tight.card, query.rows, "run", None)
        np.testing.assert_allclose(oracle.ask(query).probs, expected.probs, atol=1e-4)
        with pytest.raises(BudgetSpent):
            oracle.ask(query)
        assert tight.usage().queries == oracle.spent == query.rows


def test_pieces_fit_the_body_limit_and_graphs_stay_whole():
    pieces = list(
        split_to_limits(Query(X, batch=np.arange(60) // 6), Limits(**ROOMY | {"max_body_bytes": 4000}))
    )
    assert np.concatenate([rows for rows, _ in pieces]).tolist() == list(range(10))
    for rows, piece in pieces:
        assert len(codec.encode({}, "inputs", piece.arrays(), piece.arrays())[0]) <= 4000
        assert (piece.x == X.reshape(10, 6, 64)[rows].reshape(-1, 64)).all() and piece.rows == len(rows)


def test_a_component_that_cannot_fit_is_an_error():
    with pytest.raises(TooLarge, match="connected query of 2 nodes"):
        list(split_to_limits(Query(X, EDGES), Limits(**ROOMY | {"max_rows": 1})))
