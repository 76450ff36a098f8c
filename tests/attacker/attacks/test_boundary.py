"""The boundary attack, as a whole on the digits victims and then part by part."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

from gmlaas_attacker.attacks.boundary.attack import Boundary
from gmlaas_attacker.attacks.boundary.calibration import calibrate
from gmlaas_attacker.attacks.boundary.head_selection import FAMILIES
from gmlaas_attacker.attacks.boundary.planning import round_ends
from gmlaas_attacker.attacks.boundary.sampler import Sampler
from gmlaas_attacker.attacks.boundary.seeking import Seeker
from gmlaas_attacker.queries.probes import NODES, AnsweredProbes, ask, loops, small_graphs
from gmlaas_attacker.queries.rounds import rounds
from gmlaas_attacker.surrogates.low_rank.flips import Flips
from gmlaas_attacker.surrogates.low_rank.heads import Head
from gmlaas_attacker.surrogates.low_rank.model import LowRankSurrogate
from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.graphs.tensors import inputs_of
from gmlaas_shared.models.folder import load_model
from gmlaas_shared.query import Answer, check


class Direct:
    """An oracle around a network that applies the server's checks and keeps what it was sent."""

    def __init__(self, model, feature_range=(0, 1), output="labels", unit=1.0):
        self.model, self.unit, self.queries = model.eval(), unit, []
        self.card = Card(
            name="direct",
            feature_range=feature_range,
            output=output,
            limits=Limits(max_rows=10**4, max_nodes=10**4, max_edges=10**5, max_body_bytes=10**8),
            **model.spec.model_dump(include={"task", "features", "classes"}),
        )

    def ask(self, query):
        check(query, self.card)
        self.queries.append(query)
        inputs = inputs_of(query)
        probs = self.model(**inputs | {"x": inputs["x"] / self.unit}).softmax(1).detach().numpy()
        return Answer(probs.argmax(1), probs if self.card.output == "probs" else None)

    def steps(self, budget, **settings):
        torch.manual_seed(0)
        return list(Boundary(**settings).run(self, budget, None))


def untrained(task="node", arch="gcn", features=12, classes=3):
    torch.manual_seed(1)
    return Network(Spec(task=task, arch=arch, features=features, classes=classes))


def fidelity(step, victim, unit=1.0):
    data = stored_dataset(victim)
    copied = step.model(data.x * unit, data.edge_index).argmax(1)
    return float((copied == load_model(victim)(data.x, data.edge_index).argmax(1)).float().mean())


def test_seeking_beats_noise_and_reports_its_progress(victim, run_locally):
    run, scores, _ = run_locally(victim, "boundary", 2000)
    _, noise, _ = run_locally(victim, "noise", 2000)
    assert run.server_queries == 2000
    assert scores.fidelity > 0.95
    assert 1 - scores.fidelity < (1 - noise.fidelity) / 2
    assert scores.notes["flip_rate"] == 0
    assert 0.6 < scores.notes["estimated_agreement"] < scores.fidelity


def test_the_estimate_is_agreement_on_random_queries(victim):
    oracle = Direct(load_model(victim))
    last = oracle.steps(3000)[-1]
    sampler = Sampler(oracle.card, in_range=False)
    sampler.scale, sampler.offset = last.notes["scale"], last.notes["offset"]
    probes = sampler.draw(loops(500))
    truth, copied = (ask(asked, probes, 2000, False).labels for asked in (oracle, Direct(last.model)))
    assert last.notes["estimated_agreement"] == pytest.approx(
        float((truth == copied).float().mean()), abs=0.15
    )


def test_probabilities_are_used_unless_declined(victim):
    oracle = Direct(load_model(victim), output="probs")
    soft, hard = (fidelity(oracle.steps(500, use_probs=use)[-1], victim) for use in (True, False))
    assert soft > 0.9 and soft > hard + 0.1


@pytest.mark.parametrize("prob", [0.5, 1.0])
def test_flips_that_start_midway_are_noticed_and_do_no_harm(victim, run_locally, prob):
    _, scores, _ = run_locally(victim, "boundary", 4000, flip_after=2000, flip_prob=prob)
    before = next(score for score in scores.checkpoints if score.queries == 2000)
    assert before.notes["flip_rate"] == 0
    assert scores.notes["flip_rate"] == pytest.approx(prob, abs=0.21)
    assert scores.fidelity > before.fidelity - 0.03


def test_in_range_holds_and_still_copies(victim):
    oracle = Direct(load_model(victim))
    assert fidelity(oracle.steps(2000, in_range=True)[-1], victim) > 0.9
    x = np.concatenate([query.x for query in oracle.queries])
    assert x.min() >= 0 and x.max() <= 1


@pytest.mark.parametrize("unit", [1e-3, 255])
def test_the_features_unit_does_not_matter(victim, unit):
    oracle = Direct(load_model(victim), feature_range=(0, unit), unit=unit)
    assert fidelity(oracle.steps(2000)[-1], victim, unit) > 0.93


def test_a_range_far_too_wide_is_found_out(victim):
    oracle = Direct(load_model(victim), feature_range=(0, 500))
    last = oracle.steps(2000)[-1]
    assert last.notes["scale"] < 2
    assert fidelity(last, victim) > 0.9


@pytest.mark.parametrize("arch", ["gcn", "sage"])
def test_the_family_is_learned_from_answers(arch):
    oracle = Direct(untrained(arch=arch), feature_range=(-3, 3), output="probs")
    assert oracle.steps(2000)[-1].model.spec.arch == arch


def test_link_models_are_copied(link_victim, run_locally):
    run, scores, _ = run_locally(link_victim, "boundary", 3000, output="probs")
    assert run.server_queries == 3000
    assert scores.fidelity > 0.85 > 0.7 > scores.majority_fidelity


def test_small_requests_suffice(victim, run_locally):
    run, _, _ = run_locally(victim, "boundary", 400, max_nodes=3)
    assert (run.status, run.server_queries) == ("finished", 400)


@pytest.mark.parametrize("budget", [1, 7, 49, 323])
@pytest.mark.parametrize(("task", "features", "classes"), [("node", 1, 2), ("node", 5, 40), ("link", 5, 2)])
def test_any_budget_is_spent_exactly_on_any_shape(budget, task, features, classes):
    oracle = Direct(untrained(task, features=features, classes=classes))
    model = oracle.steps(budget)[-1].model
    assert sum(query.rows for query in oracle.queries) == budget
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("output", ["labels", "probs"])
def test_a_constant_victim_is_copied_as_such(output):
    victim = untrained()
    for weight in victim.parameters():
        weight.detach().zero_()
    victim.encoder.convs[1].bias.detach()[1] = 5
    model = Direct(victim, feature_range=(0, 0), output=output).steps(400)[-1].model
    assert (model(torch.zeros(1, 12), torch.empty(2, 0, dtype=torch.long)).argmax(1) == 1).all()


def test_a_checkpoint_is_the_end_of_a_shorter_run():
    short, long = (Direct(untrained()).steps(budget) for budget in (1000, 1200))
    torch.testing.assert_close(short[-1].model.state_dict(), long[len(short) - 1].model.state_dict())


def test_rounds_land_on_round_numbers_and_total_work_is_linear():
    ends = list(accumulate(rounds(100_000, round_ends(120), spent=120), initial=120))
    assert {1000, 2000, 6000, 10_000, 20_000, 100_000} <= set(ends)
    assert all((after - before) % NODES == 0 for before, after in pairwise(ends))
    assert sum(ends) < 11 * sum(end for end in ends if end <= 10_000)


@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: f"{family.arch}{family.layers}")
def test_a_dense_head_computes_what_its_exported_network_does(family, task):
    card = Direct(untrained(task, classes=2)).card
    head, projection = Head(family, card, 6), torch.randn(12, 6) / 3
    for name, weight in head.named_parameters():
        weight.detach().normal_(std=5 if "attention" in name else 0.05)
    probes = Sampler(card, in_range=False).draw(torch.cat([small_graphs(20), loops(2)]))
    answers = ask(Direct(head.network(projection, 0.5), output="probs"), probes, 22 * NODES, True).answers
    expected = (0.5 * head(probes.x @ projection, probes.adjacency)).softmax(-1)
    torch.testing.assert_close(answers, expected, atol=1e-5, rtol=0)


def test_seeking_ties_the_classes_asked_for():
    oracle = Direct(untrained(features=50, classes=4))
    sampler = Sampler(oracle.card, in_range=False)
    evidence = calibrate(sampler, lambda probes, rows: ask(oracle, probes, rows, False), 1000)
    surrogate, probes = LowRankSurrogate(oracle.card, sampler.scale, evidence), sampler.draw(loops(30))
    moved = Seeker(surrogate, sampler).seek(probes, torch.tensor([1, 2, 4]).repeat_interleave(10))
    before, after = (surrogate.logits(each).sort(descending=True).values for each in (probes, moved))
    spread = (before[..., 0] - before[..., 3]).mean()
    assert torch.equal(moved.x[:10], probes.x[:10])
    assert (after[10:20, :, 0] - after[10:20, :, 1]).mean() < 0.05 * spread
    assert (after[10:20, :, 0] - after[10:20, :, 3]).mean() > 0.3 * spread
    assert (after[20:, :, 0] - after[20:, :, 3]).mean() < 0.1 * spread


def test_noise_is_orthogonal_across_calls():
    sampler = Sampler(Direct(untrained()).card, in_range=False)
    noise = torch.cat([sampler.orthogonal(1), sampler.orthogonal(2)]).flatten(0, 1)
    torch.testing.assert_close(noise @ noise.T / 12, torch.eye(12), atol=1e-5, rtol=0)


def test_the_start_of_flipping_is_placed_in_hindsight():
    flips, guesses = Flips(classes=3, probes=1), torch.tensor([9.0, 0, 0]).expand(2, NODES, 3)
    for label in [0] * 5 + [1] * 5:
        answers = torch.eye(3)[label].expand(2, NODES, 3)
        flips.observe(
            1, guesses, AnsweredProbes(torch.zeros(2, NODES, 1), loops(2), torch.ones(2, 1, 1), answers), 0
        )
    assert flips.rates.tolist() == [0] * 6 + [1] * 5
