"""`guard`, on the handwritten digits as nodes, as links and as whole graphs."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from tests.server.guarded import TASKS, one_by_one

from gmlaas_server.defense_parts.storage import open_defense
from gmlaas_server.defenses import build_defense
from gmlaas_server.defenses.guard.replay import ScoredRequests
from gmlaas_server.evidence import ENOUGH_REAL, ITEM, MAX_ITEMS, SUSPECTS
from gmlaas_server.http.examples import example_queries
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.errors import GmlaasError, Throttled
from gmlaas_shared.query import Answer, Query

SECRET = b"secret"
DRIFTS = {
    "jitter": lambda x, random: x + 1e-6 * random.standard_normal(x.shape),
    "noise": lambda x, random: x * (1 + 0.1 * random.standard_normal(x.shape)),
    "added noise": lambda x, random: x + 0.1 * x.std() * random.standard_normal(x.shape),
    "scaled down": lambda x, random: 0.8 * x,
    "scaled up": lambda x, random: 1.2 * x,
    "rounded": lambda x, random: x.round(1),
    "float16": lambda x, random: (0.97 * x).astype("f2"),
    "dropped": lambda x, random: x * (random.random(x.shape) > 0.05),
    "a zeroed column": lambda x, random: x * (np.arange(x.shape[1]) != x.shape[1] // 3),
}


def attack(server, keys=SUSPECTS):
    """Get so many keys flagged."""
    attackers = [server.key() for _ in range(keys)]
    noise = np.random.default_rng(0).normal(size=(40, server.card.features)).astype("f4")
    graphs = np.arange(40) // 2 if server.card.task == "graph" else None
    pairs = np.array([[0], [1]]) if server.card.task == "link" else None
    assert not any(key.answers([Query(noise, batch=graphs, pairs=pairs)]) for key in attackers)
    return attackers


@pytest.mark.parametrize("task", TASKS)
def test_forgeries_are_flagged_and_real_items_are_not(fit_for, host, task):
    server = host(fitted := fit_for(task))
    honest, forger = server.key(), server.key()
    answered = forger.answers(fitted.forged)
    assert len(answered) < 30 and forger.standing.flagged and "unlike real ones" in forger.standing.why
    assert forger.answers(fitted.real) == []
    assert fitted.are_true(fitted.real, honest.answers(fitted.real))
    assert honest.standing.items > 50 and not honest.standing.flagged
    assert fitted.are_true(fitted.forged[: len(answered)], answered)
    assert honest.report.altered == forger.report.altered == 0


def test_a_flagged_key_gets_403_free_of_charge_until_it_is_cleared(fit_for, host):
    key, real = host(fitted := fit_for("node")).key(), fitted.nodes(3)
    assert key.predict(real).status_code == 200
    by_id = {"json": {"nodes": [0]}}
    for reply in key.predict(fitted.marginals(100)), key.http("POST", "/v1/models/node/predict", **by_id):
        assert (reply.status_code, reply.json()["type"]) == (403, "urn:gmlaas:flagged")
        assert "contact the operator" in reply.json()["detail"].lower()
        assert "retry-after" not in reply.headers
    usage = key.http("GET", "/v1/usage").json()
    assert (usage["queries"], usage["requests"]) == (3, 1)
    key.clear()
    assert key.predict(real).status_code == 200 and not key.standing.flagged


@pytest.mark.parametrize("task", TASKS)
def test_under_log_a_flagged_key_keeps_its_true_answers(fit_for, host, task):
    key = host(fitted := fit_for(task), action="log").key()
    queries = [*fitted.forged[:30], *fitted.real[:5]]
    assert fitted.are_true(queries, key.answers(queries))
    assert (key.standing.flagged, key.standing.action, key.report.altered) == (True, "log", 0)


def test_under_throttle_a_flagged_key_waits_for_true_answers(fit_for, host, wait_for):
    server = host(fitted := fit_for("node"), action="throttle", throttle_rate=10)
    key, honest, real = server.key(), server.key(), Query(fitted.nodes(1))
    with pytest.raises(Throttled) as refused:
        key.ask(Query(fitted.marginals(100)))
    assert refused.value.retry_after == pytest.approx(10, abs=0.1)
    assert key.standing.flagged and key.report.queries == 0
    assert key.predict(fitted.nodes(100)).status_code == 429
    assert honest.predict(fitted.nodes(100)).status_code == 200
    reply = wait_for(lambda: (reply := key.predict(real.x)).is_success and reply, 10)
    assert fitted.true_rows(real, Answer(None, reply.json()["probs"])).all()


def test_it_cannot_be_set_to_give_false_answers():
    with pytest.raises(GmlaasError, match="action"):
        build_defense("guard", {"action": "decoy"})


@pytest.mark.parametrize("drift", DRIFTS)
@pytest.mark.parametrize("task", ["node", "graph"])
def test_a_customer_whose_data_has_drifted_is_not_flagged_even_during_an_attack(fit_for, host, task, drift):
    server, random = host(fitted := fit_for(task)), np.random.default_rng(0)
    attack(server)
    queries = one_by_one(fitted.nodes(100)) if task == "node" else fitted.real
    drifted = [replace(query, x=DRIFTS[drift](query.x, random).astype("f4")) for query in queries]
    assert not np.array_equal(Query.join(queries).x, Query.join(drifted).x)
    key = server.key()
    assert fitted.are_true(drifted, key.answers(drifted))
    assert key.standing.items > 0.8 * len(drifted) and not key.standing.flagged


@pytest.mark.parametrize(("task", "segment"), [("node", "class"), ("graph", "class"), ("graph", "size")])
def test_a_customer_of_the_rarest_class_or_of_one_size_is_not_flagged(fit_for, host, task, segment):
    server = host(fitted := fit_for(task))
    attack(server)
    groups = (fitted.data.y if segment == "class" else fitted.data.batch.bincount()).numpy()[fitted.rows]
    values, counts = np.unique(groups, return_counts=True)
    enough = values[counts >= 10]
    for value in [values[counts.argmin()]] if segment == "class" else [enough[0], enough[-1]]:
        key, queries = server.key(), fitted.about(fitted.rows[groups == value][:60])
        assert fitted.are_true(queries, key.answers(queries)) and key.standing.items >= 9


def edits_of(fitted, row):
    """The row, then copies that each have one more of the features that real rows mostly lack."""
    x = fitted.data.x.numpy()
    filled = np.count_nonzero(x, axis=0)
    rare = np.flatnonzero((row == 0) & (filled > 0) & (filled < len(x) / 2))
    return one_by_one(np.array([row, *(np.where(np.arange(len(row)) == i, x.max(0), row) for i in rare)]))


def test_edits_count_against_a_key_until_it_has_sent_items_that_look_real(fit_for, host):
    server = host(fitted := fit_for("node"))
    edits = edits_of(fitted, fitted.nodes(1)[0])
    editor, customer, repeater = server.key(), server.key(), server.key()
    assert len(editor.answers(edits)) < len(edits)
    assert editor.standing.reasons[0].signal == "new features added to an earlier item"

    customer.ask(Query(fitted.nodes(5 * ENOUGH_REAL)))
    assert fitted.are_true(edits, customer.answers(edits))

    noise = 1 + 0.01 * np.random.default_rng(0).standard_normal((30, 1), "f4")
    assert len(repeater.answers(one_by_one(edits[0].x * noise))) == 30 and repeater.standing.items == 1


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("attacked", [False, True])
def test_the_simulation_agrees_with_the_service(fit_for, host, task, attacked):
    fitted, random = fit_for(task), np.random.default_rng(0)
    edits = edits_of(fitted, fitted.nodes(1)[0]) if task == "node" else []
    queries = [*fitted.real[:20], *fitted.forged[:30], *edits]
    orders = [random.integers(*among, size=25) for among in [(0, 20), (10, 35), (15, 50), (20, 50)]]
    orders += [np.arange(50, len(queries))] * bool(edits)
    outcomes = set()
    for order in orders:
        attack(server := host(fitted), SUSPECTS * attacked)
        simulated = ScoredRequests(fitted.defense.detector, queries, server.secret)
        limits = np.log(fitted.defense.watch().thresholds)
        flagged = [
            (simulated.highest_wealth(order[:end]) >= limits)[: 1 + attacked].any()
            for end in range(1, len(order) + 1)
        ]
        assert len(server.key().answers(queries[i] for i in order)) == flagged.count(False)
        outcomes.add(flagged[-1])
    assert outcomes == {False, True}


def test_a_new_key_is_flagged_sooner_while_three_others_are_suspect(fit_for, host):
    fitted = fit_for("node")
    forged = one_by_one(fitted.marginals(100))

    def answered(others, cleared=0, **settings):
        server = host(fitted, **settings)
        for key in attack(server, others)[:cleared]:
            key.clear()
        return len(server.key().answers(forged))

    assert answered(SUSPECTS) < answered(SUSPECTS - 1) == answered(0) < len(forged)
    assert answered(SUSPECTS, cleared=1) == answered(0)
    assert answered(SUSPECTS, across_keys=False) == answered(0, across_keys=False)


def test_other_keys_that_send_copies_of_its_items_change_nothing_for_a_key(fit_for, host):
    fitted, seen = fit_for("node"), []
    real = fitted.nodes(60)
    for framers in (0, SUSPECTS + 1):
        server = host(fitted, {"budget": 1000})
        key, replies = server.key(), []
        for part in np.split(real, 3):
            for other in (server.key() for _ in range(framers)):
                other.answers([Query(part), Query(part * 1.01), *edits_of(fitted, part[0])])
                assert other.answers([Query(np.vstack([part, fitted.marginals(400)]))]) == []
            replies.append(key.predict(part).raise_for_status())
        standing = key.standing.model_dump(exclude={"key_id"})
        seen.append(([(reply.content, reply.headers) for reply in replies], standing))
    assert seen[0] == seen[1] and not standing["flagged"] and standing["items"] > 50


@pytest.mark.parametrize("task", TASKS)
def test_the_examples_in_docs_get_true_answers_add_no_suspicion_and_are_no_real_rows(fit_for, host, task):
    server = host(fitted := fit_for(task))
    key, examples = server.key(), example_queries(server.card)
    paths = key.http("GET", "/openapi.json").json()["paths"]
    for path in ("/v1/models/{name}/predict", "/v2/models/{name}/infer"):
        shown = paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"]
        assert shown.keys() == examples.keys()
        for title, example in shown.items():
            reply = key.http("POST", path.format(name=task), json=example["value"]).raise_for_status().json()
            probs = reply.get("probs") or next(o["data"] for o in reply["outputs"] if o["name"] == "probs")
            query = Query(**{k: np.array(v, "f4" if k == "x" else "i8") for k, v in examples[title].items()})
            assert fitted.true_rows(query, Answer(None, np.reshape(probs, (query.rows, -1)))).all()
    assert key.standing is None

    # The last example has features. Those of a graph model are too few for one node to give anything away.
    if task != "graph":
        assert not (fitted.data.x.numpy()[:, None] == query.x).all(2).any()
    key.ask(replace(query, x=query.x * 0.9))
    assert key.standing is not None


def test_the_printed_curl_line_gets_a_true_answer_and_adds_no_suspicion(fit_for, start_server):
    fitted = fit_for("graph")
    server = start_server("--model", fitted.folder, "--defense", "guard", "--output", "probs")
    body, url = re.search(r"-d '(.*)' (\S+)", server.banner).groups()
    query = Query(**{k: np.array(v, "f4" if k == "x" else "i8") for k, v in json.loads(body).items()})
    with server.client(server.key_file.read_text().strip()) as client:
        for _ in range(3):
            assert fitted.true_rows(query, Answer(None, client.post(url, content=body).json()["probs"])).all()
    with server.client(server.admin_key_file.read_text().strip()) as admin:
        (key,) = admin.get("/admin/keys").json()["keys"]
    assert (key["queries"], key["suspicions"]) == (3, [])
    assert len(query.x) < fitted.data.batch.bincount().min()  # so it is no real graph


@pytest.mark.parametrize("task", ["node", "graph"])
def test_the_fit_uses_no_test_item(fit_for, task):
    fitted = fit_for(task)
    kept, hidden = torch.arange(len(fitted.data.y)).tensor_split([120])
    data = replace(fitted.data, train=kept[:100], val=kept[100:], test=hidden)

    def fit(changed):
        nodes = changed if task == "node" else torch.isin(data.batch, changed)
        x, y = data.x.index_put((nodes,), torch.tensor(7.0)), data.y.index_fill(0, changed, 0)
        victim = Predictor(fitted.plain.network, replace(data.with_fields(x=x), y=y))
        return build_defense("guard", {}).fit(victim, None)

    def same(one, other):
        return all(torch.equal(one[name], other[name]) for name in one)

    assert same(untouched := fit(kept[:0]), fit(hidden)) and not same(untouched, fit(kept[:1]))


def test_the_items_that_it_learned_from_are_not_flagged(fit_for):
    """With few items and many words, each fits the detector far better than a new one would."""
    fitted, random = fit_for("node"), torch.Generator().manual_seed(0)
    learned, hidden = torch.arange(len(fitted.data.y)).tensor_split([150])
    frequencies = 0.3 / torch.arange(1, 1201) ** 0.5
    words = (torch.rand(len(fitted.data.y), 1200, generator=random) < frequencies).float()
    data = replace(fitted.data, train=learned[:100], val=learned[100:], test=hidden)
    victim, guard = Predictor(fitted.plain.network, data.with_fields(x=words)), build_defense("guard", {})
    guard.attach(victim, guard.fit(victim, None))
    assert not flags(guard, one_by_one(words[learned].numpy()))


def flags(guard, queries):
    wealths = ScoredRequests(guard.detector, queries, SECRET).highest_wealth(np.arange(len(queries)))
    return (wealths >= np.log(guard.watch().thresholds)).any()


def test_rows_that_rounding_has_blanked_pass_but_probes_of_one_feature_do_not(fit_for):
    fitted, random = fit_for("node"), np.random.default_rng(0)
    shape, scales = (len(fitted.data.y), 200), np.repeat([0.12, 0.02], 100)
    x = (random.exponential(scales, shape) * (random.random(shape) < 0.1)).astype("f4")
    victim = Predictor(fitted.plain.network, fitted.data.with_fields(x=torch.tensor(x)))
    guard = build_defense("guard", {})
    guard.attach(victim, guard.fit(victim, None))
    rounded = x[fitted.rows].round()
    assert 20 < rounded.any(1).sum() < len(rounded) / 2
    assert not flags(guard, one_by_one(rounded))
    assert flags(guard, one_by_one(random.permutation(np.eye(200, dtype="f4"))[:30]))


def test_tuning_finds_the_least_tolerance_that_spares_the_honest_clients(fit_for):
    fitted = fit_for("node")
    usual, noise = one_by_one(fitted.nodes(100)), np.random.default_rng(0).normal(size=(100, 64))
    unusual = one_by_one(fitted.nodes(100) + 0.17 * np.ptp(fitted.nodes(100)) * noise.astype("f4"))
    assert fitted.defense.tuned_to([usual, [Query(nodes=fitted.rows)]]) == {"tolerance": 1}
    settings = fitted.defense.tuned_to([usual, unusual])
    tuned = open_defense(fitted.folder, "guard", settings, fitted.plain)
    assert flags(fitted.defense, unusual) and not flags(tuned, unusual) and settings["tolerance"] < 40


def odd_queries(fitted):
    """Empty, tiny and huge values, without edges, and a single node with and without a loop."""
    real = fitted.real[0]
    scaled = [replace(real, x=real.x * scale, edge_index=None) for scale in (0, 1e-42, -1e6)]
    lone = Query(
        real.x[:1],
        batch=None if real.batch is None else real.batch[:1],
        pairs=None if real.pairs is None else np.zeros((2, 1), "i8"),
    )
    return [*scaled, lone, replace(lone, edge_index=np.zeros((2, 1), "i8"))]


@pytest.mark.parametrize("task", TASKS)
def test_evidence_is_the_same_in_any_company(fit_for, task):
    fitted = fit_for(task)
    odd, by_id = odd_queries(fitted), [Query(nodes=fitted.rows)] * (task == "node")
    queries = [*odd, *by_id, *fitted.real[:5], Query.join(fitted.real[:20]), *fitted.forged[:5], odd[0]]
    with np.errstate(all="raise", under="ignore"):
        together = [each.items for each in fitted.defense.evidence(queries, SECRET)]
        assert together == [fitted.defense.evidence([query], SECRET)[0].items for query in queries]
    assert [bool(items) for items in together] == [query.x is not None for query in queries]


@pytest.mark.parametrize("task", TASKS)
def test_one_odd_input_is_answered_and_flags_no_key(fit_for, host, task):
    server = host(fitted := fit_for(task))
    for query in odd_queries(fitted):
        key, alone = server.key(), task == "graph" or query.x.min() >= 0
        query = query if alone else replace(query, x=query.x[:2])  # each absurd node counts
        assert fitted.true_rows(query, key.ask(query)).all() and not key.standing.flagged

    blank, key = odd_queries(fitted)[0], server.key()
    assert len(key.answers([blank] * 20)) == 20 and key.standing.why == ""


def test_a_huge_first_request_is_not_answered_even_among_copies_of_real_nodes(fit_for, host):
    server, random = host(fitted := fit_for("node")), np.random.default_rng(0)
    copies = np.tile(fitted.nodes(10), (950, 1))
    for cover in (copies[:0], copies, copies * (1 + 0.01 * random.random(copies.shape, "f4"))):
        query = Query(np.concatenate([cover, fitted.marginals(500)]))
        assert server.key().answers([query]) == []
        assert 0 < len(fitted.defense.detector.judge([query], SECRET)[0].items) <= MAX_ITEMS
    honest = server.key()
    assert honest.answers([Query(copies)]) and honest.standing.items == 10
    assert honest.answers([Query(fitted.data.x.numpy())]) and not honest.standing.flagged


def test_a_graph_counts_once_in_any_order_and_the_secret_hides_its_fingerprints(fit_for):
    fitted = fit_for("graph")
    query, order = fitted.real[0], np.random.default_rng(0).permutation(len(fitted.real[0].x))
    shuffled = replace(query, x=query.x[order], edge_index=order.argsort()[query.edge_index[:, ::-1]])
    once, twice, other = (
        np.frombuffer(fitted.defense.evidence([each], secret)[0].items, ITEM)["prints"].tolist()
        for each, secret in [(query, SECRET), (Query.join([shuffled, query]), SECRET), (query, b"other")]
    )
    assert once == twice != other


@pytest.mark.parametrize("name", ["guard", "decoy"])
def test_what_it_cannot_learn_from_is_refused(fit_for, name):
    fitted, defense = fit_for("graph"), build_defense(name, {})
    with pytest.raises(GmlaasError, match=f"{name} takes no --pool"):
        defense.fit(fitted.plain, fitted.data.graph.take(fitted.data.val))
    few = replace(fitted.data, test=torch.arange(99, len(fitted.data.y)))
    with pytest.raises(GmlaasError, match="needs 100 real items outside the test set, not 99"):
        defense.fit(Predictor(fitted.plain.network, few), None)
