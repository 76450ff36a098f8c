"""Which candidates and attacks an audit tries, and what it then recommends."""

import pytest
from tests.auditing.outcomes import outcome, policy

import gmlaas
from gmlaas import demonstration
from gmlaas.auditing.candidates import all_candidates, candidate_defenses, candidates_of, default_candidates
from gmlaas.auditing.judging import conclusions
from gmlaas.auditing.measuring.suite import plans_against
from gmlaas.auditing.page import rendered
from gmlaas.auditing.procedure import Procedure
from gmlaas_attacker.attacks import ATTACKS
from gmlaas_server.defenses import DEFENSES

CANDIDATES = all_candidates()


class Scripted:
    """In place of a Measurer. Under each policy, the attacks without real data get `reach(policy)`."""

    def __init__(self, report, options, reach):
        self.victim, self.gaps, self.attacker = report.model, [], self
        self._report, self._options, self._reach = report, options, reach

    def trials(self, batch):
        return [result.trials for result in self.measure([each for each, _ in batch])]

    def given(self, policy, traffic):
        return self.measure([policy])[0]

    def tuned(self, batch):
        return batch

    def measure(self, batch):
        results = []
        for each in batch:
            made = outcome(self._report, self._reach(each), options=self._options)
            made = made.model_copy(update={"name": each.name, "changes": each.changes, "lies": each.lies})
            objection = conclusions.objection_to(made, made.customers, self._options)
            results.append(made.model_copy(update={"objection": objection}))
        return results


def scripted(report, given, reach, **options):
    """The procedure after it has run, and its choice."""
    options = report.options.model_copy(update={"candidates": default_candidates()} | options)
    procedure = Procedure(Scripted(report, options, reach), given, options)
    procedure.measure_given([])
    return procedure, procedure.measure_candidates()


def recommended(report, given, lying=0.3, guarded=0.7, **options):
    """The choice, and all that was tried, where lies cost honest clients nothing."""

    def reach(each):
        return lying if each.lies else guarded if "guard" in each.defenses else 0.9

    procedure, chosen = scripted(report, given, reach, **options)
    return chosen, [*procedure.policies.values()]


def test_a_default_audit_tries_guard_first_and_nothing_that_lies(report):
    chosen, tried = recommended(report, policy())
    assert chosen is tried[1] and chosen.name == "guard" and not any(each.lies for each in tried)


@pytest.mark.parametrize(
    ("settings", "name", "defenses"),
    [
        ({"defense": ["decoy"]}, "guard in place of decoy", {"guard"}),
        ({"flip_after": 5, "defense": ["validate"]}, "guard in place of flip", {"validate", "guard"}),
        ({"defense": ["guard", "reprogram"]}, "without reprogram", {"guard"}),
        ({"defense": ["round"], "output": "probs"}, "labels only + guard", {"round", "guard"}),
    ],
)
def test_a_default_audit_never_recommends_a_policy_that_lies(report, settings, name, defenses):
    chosen, _ = recommended(report, policy(**settings))
    assert (chosen.name, {*chosen.defenses}, chosen.lies) == (name, defenses, False)


@pytest.mark.parametrize("name", candidate_defenses(lying=True))
def test_a_named_candidate_that_lies_must_do_better_than_a_tie(report, name):
    assert name in recommended(report, policy(), candidates=("guard", name))[0].defenses
    assert recommended(report, policy(), lying=0.69, candidates=("guard", name))[0].name == "guard"


def test_the_owners_lying_defense_stays_if_guard_is_not_tried(report):
    given = policy(defense=["decoy"])
    assert recommended(report, given, candidates=("labels",))[0] is given


def test_the_demo_shows_one_policy_that_lies_and_never_recommends_it(report, tmp_path, monkeypatch):
    monkeypatch.setattr(demonstration, "train", lambda dataset, out, device: None)
    monkeypatch.setattr(demonstration, "audit", lambda victim, out, **options: options)
    options = gmlaas.demo(out=tmp_path / "demo")
    for guarded, name in [(0.7, "guard"), (0.9, "given policy")]:
        chosen, tried = recommended(report, policy(), guarded=guarded, **options)
        assert chosen.name == name and sum(each.lies for each in tried) == 1


@pytest.mark.parametrize(
    ("settings", "lucky", "gate"),
    [
        ({}, lambda policy: "decoy" in policy.defenses, "undecided"),
        ({}, lambda policy: policy.budget is not None, "undecided"),
        ({"flip_after": 5}, lambda policy: "flip" not in policy.defenses or policy.budget, "held"),
    ],
    ids=["false answers", "a budget", "a defense that works"],
)
def test_no_candidate_changes_the_verdict_on_the_given_policy(report, settings, lucky, gate):
    found = []
    for candidates in [(), *((name,) for name in CANDIDATES), CANDIDATES]:
        procedure, _ = scripted(
            report, policy(**settings), lambda policy: 0.9 if lucky(policy) else 0.3, candidates=candidates
        )
        given = procedure.results["given policy"]
        assert conclusions.gate_of(given, report.options.model_copy(update={"max_fidelity": 0.8})) == gate
        found.append((given.levels, given.trials, procedure.control))
    assert all(each == found[0] for each in found)


@pytest.mark.parametrize(("enough", "budgets"), [(20, [40, 20]), (0, [40, 20, 10])])
def test_a_budget_that_misses_is_halved(report, enough, budgets):
    procedure, _ = scripted(
        report, policy(), lambda each: 0.7 if each.budget == enough else 0.9, candidates=("budget",)
    )
    assert [each.budget for each in procedure.policies.values()] == [None, *budgets]


@pytest.mark.parametrize(
    ("settings", "faced", "spared"),
    [
        ({"flip_after": 5}, {"vote", "mimic"}, {"near-copies"}),
        ({"defense": ["validate"]}, {"boundary in range"}, {"boundary"}),
        ({"defense": ["p-poison"], "output": "probs"}, {"boundary on labels", "active on labels"}, set()),
        ({"defense": ["guard"]}, {"near-copies", "early mimic"}, {"vote"}),
        ({"defense": ["tests.auditing.plugins:Unfit"]}, {"vote", "near-copies", "early mimic"}, set()),
        ({"output": "probs"}, {"boundary on labels"}, {"active without ids"}),
        ({"defense": ["decoy"]}, {"active", "active without ids"}, set()),
        ({"node_ids": False}, {"active", "real-data", "forms-real"}, set()),
    ],
)
def test_a_defense_faces_the_attacks_that_know_it(report, settings, faced, spared):
    names = {plan.name for plan in plans_against(policy(**settings), report.model, report.options)}
    assert faced <= names and not spared & names


def test_the_candidates_keep_their_names():
    assert default_candidates() == ["guard", "tiebreak", "round", "labels", "node-ids", "budget"]
    assert candidate_defenses(lying=True) == ["flip", "reprogram", "decoy"]


def test_a_registry_line_is_all_that_an_audit_needs_of_a_new_method(report, monkeypatch):
    monkeypatch.setitem(ATTACKS, "probe", "tests.auditing.plugins:Probe")
    monkeypatch.setitem(DEFENSES, "fence", "tests.auditing.plugins:Fence")
    options = report.options.model_copy(update={"candidates": default_candidates()})
    (fenced,) = (each for each in candidates_of(policy(), report.model, options) if "fence" in each.defenses)
    assert fenced.name == "fence height 1,000"
    for each, tried in [(fenced, True), (policy(), False)]:
        assert ("probe" in {plan.name for plan in plans_against(each, report.model, options)}) == tried
    trial = report.given.trials[0].model_copy(update={"method": "probe"})
    given = report.given.model_copy(update={"settings": fenced.settings, "trials": [trial]})
    page = rendered(report.model_copy(update={"policies": [given, *report.policies[1:]]}))["report.html"]
    assert "<b>probe</b> feels for the range." in page and "<b>fence</b> keeps to the range." in page


def test_candidates_keep_what_they_do_not_change(report):
    given = policy(output="probs", flip_after=7, budget=900, rate="5/s")
    options = report.options.model_copy(update={"candidates": CANDIDATES})
    found = {
        each.name: each
        for each in candidates_of(given, report.model.model_copy(update={"nodes": 0}), options)
    }
    added = [f"labels only + {name}" for name in ("guard in place of flip", "reprogram", "decoy")]
    assert [*found] == ["labels only", "no defenses", added[0], "round in place of flip", *added[1:]]
    last = found["labels only + decoy"]
    assert (last.defenses, last.budget, last.limit) == ({"flip": {"after": 7}, "decoy": {}}, 900, (5, 75))


def test_a_policy_that_flags_keys_gets_no_second_such_defense(report):
    given = policy(defense=["tests.auditing.plugins:Suspicious"])
    options = report.options.model_copy(update={"candidates": CANDIDATES})
    names = {
        each.name for each in candidates_of(given, report.model.model_copy(update={"nodes": 0}), options)
    }
    assert "reprogram" in names and not {"guard", "decoy"} & names


def test_a_defense_that_is_on_already_is_tuned_again(report):
    options = report.options.model_copy(update={"candidates": ("guard",)})
    assert "guard retuned" in {
        each.name for each in candidates_of(policy(defense=["guard"]), report.model, options)
    }
