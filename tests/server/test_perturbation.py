"""RandP, P-poison and GRAD²."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.special import softmax

import gmlaas
from gmlaas_server.defense_parts.finetuning import copy_of
from gmlaas_server.defenses import Context, build_defense
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.query import Query

QUERY = Query(np.random.default_rng(0).random((60, 64), "f4") ** 4, np.array([[0, 1, 2], [1, 2, 0]]))


@pytest.fixture(scope="module")
def plain(victim):
    return Predictor(gmlaas.load_model(victim), stored_dataset(victim))


@pytest.fixture(scope="module")
def proxy_state(plain):
    torch.manual_seed(0)
    return build_defense("grad2", {"steps": 10}).fit(plain, None)


@pytest.fixture
def perturb(plain, proxy_state):
    def run(name, secret=b"s", **settings):
        (defense := build_defense(name, settings)).attach(plain, proxy_state)
        logits = plain.logits(QUERY)
        return defense, softmax(logits, 1), softmax(defense.filter(QUERY, logits, Context(0, secret)), 1)

    return run


def gradients(network, weights, row, answers):
    """Of the cross-entropy against each answer, as a clone would take it."""
    log_probs = network(**inputs_of(QUERY))[row].log_softmax(0)
    for answer in answers:
        parts = torch.autograd.grad(-log_probs @ torch.tensor(answer).float(), weights, retain_graph=True)
        yield torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("name", ["randp", "p-poison", "grad2"])
@pytest.mark.parametrize("budget", [0.2, 1.0])
def test_the_budget_holds_and_is_used_and_labels_change_only_if_allowed(perturb, name, budget):
    for keep_label in (True, False):
        _, before, after = perturb(name, budget=budget, keep_label=keep_label)
        distances = np.abs(after - before).sum(1)
        assert budget / 2 < distances.max() <= budget + 1e-5
        if keep_label or budget == 1:
            assert (after.argmax(1) == before.argmax(1)).all() == keep_label


def test_randp_is_keyed_and_favours_no_class(perturb):
    first, again, other = (
        perturb("randp", secret, deviation=1e3, budget=2, keep_label=False)[2]
        for secret in (b"a", b"a", b"b")
    )
    assert (first == again).all() and (first.argmax(1) != other.argmax(1)).mean() > 0.7
    assert len(set(first.argmax(1))) == 10


def test_poison_follows_the_secret_alone(perturb):
    served = []
    for seed, secret in enumerate([b"one", b"one", b"two"]):
        torch.manual_seed(seed)
        state = torch.get_rng_state()
        served.append(perturb("p-poison", secret)[2])
        assert torch.get_rng_state().equal(state)
    assert np.array_equal(served[0], served[1]) and not np.allclose(served[0], served[2], atol=0.01)


def test_poison_picks_the_class_whose_gradient_turns_furthest(perturb):
    defense, before, after = perturb("p-poison", keep_label=False)
    proxy = defense.proxy(b"s").network
    for row in range(8):
        last = list(proxy.encoder.convs[-1].parameters())
        true, served, *corners = gradients(proxy, last, row, [before[row], after[row], *np.eye(10)])
        cosines = torch.cosine_similarity(torch.stack(corners), true[None])
        assert cosines.argmin() == (after - before)[row].argmax()
        assert torch.cosine_similarity(served, true, 0) < 0.8


def test_grad2_steers_the_gradient_as_well_as_a_linear_program_can(perturb, plain, proxy_state):
    _, before, after = perturb("grad2", budget=0.6, keep_label=False)
    proxy = copy_of(plain, proxy_state)
    for row in range(8):
        scores = np.array([-g.sum() for g in gradients(proxy, list(proxy.parameters()), row, np.eye(10))])
        # The move, as what each class gains and what it loses.
        bounds = [(0, None)] * 10 + [(0, p) for p in before[row]]
        signs = np.repeat([1, -1], 10)
        best = linprog(-signs * np.tile(scores, 2), [np.ones(20)], [0.6], [signs], [0], bounds)
        assert scores @ (after - before)[row] == pytest.approx(-best.fun, rel=0.03)
