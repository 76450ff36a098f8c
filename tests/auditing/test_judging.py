"""The audit's choices and its page, without a server."""

import gzip
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

import gmlaas
from gmlaas import demonstration
from gmlaas.auditing.candidates import all_candidates, candidate_defenses, candidates_of, default_candidates
from gmlaas.auditing.judging import conclusions
from gmlaas.auditing.judging.gaps import standing_gaps
from gmlaas.auditing.measuring.suite import plans_against
from gmlaas.auditing.page import read_report, render, rendered
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.procedure import Procedure
from gmlaas.auditing.report import AttackResult, HonestResult, PolicyResult
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas_attacker.attacks import ATTACKS
from gmlaas_attacker.attacks.active import Active
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.tactics.resplitting import ResplittingKeyring
from gmlaas_server.defenses import DEFENSES
from gmlaas_server.settings import exact_settings

STORED = Path(__file__).parents[2] / "experiments/results/audit"
CANDIDATES = all_candidates()
HOSTILE = '<script>alert("x")</script>&' + "w" * 60


@pytest.fixture(scope="module")
def report():
    return read_report(STORED)


def policy(**settings):
    return Policy.given(exact_settings(**settings))


def outcome(options, free, real=0.95, changes=(), served=100, loss=0.0, error=None):
    """A data-free attack that ends at `free`, and one with real data."""
    trials = [
        AttackResult(
            name="a", method="a", settings={}, knowledge="data-free", curve=[(900, 0.3), (5000, free)]
        ),
        AttackResult(name="b", method="b", settings={}, knowledge="data-free", error=error),
        AttackResult(
            name="c", method="c", settings={}, knowledge="real data", curve=[(50, 0.5), (200, real)]
        ),
    ]
    made = PolicyResult(
        name="+".join(changes),
        settings={},
        changes=changes,
        levels=conclusions.levels_of(trials, policy(), options, 0.25),
        benign={"subgraphs": HonestResult(requests=100, queries=100, served=served, loss=loss)},
        listing=None,
        trials=trials,
    )
    given = outcome(options, 1) if changes else made
    return made.model_copy(update={"objection": conclusions.objection_to(made, given, options)})


@pytest.mark.parametrize(
    ("candidate", "wins"),
    [
        ({"free": 0.4}, True),
        ({"free": 0.89}, False),  # a tie, so the fewest changes
        ({"free": 0.79, "real": 1}, True),
        ({"free": 0.4, "loss": 0.03}, False),
        ({"free": 0.4, "served": 99}, False),
        ({"free": 0.4, "error": "crashed"}, False),
    ],
)
def test_the_rule(report, candidate, wins):
    both = [outcome(report.options, 0.9), outcome(report.options, changes=["x"], **candidate)]
    assert conclusions.recommend(both, report.options, 0.8) is both[wins]


@pytest.mark.parametrize(
    ("free", "error", "knowledge", "gate"),
    [
        (0.7, None, "data-free", "held"),
        (0.2, None, "data-free", "held"),
        (0.7, None, "real data", "exceeded"),
        (0.7, "crashed", "data-free", "undecided"),
        (0.8, "crashed", "data-free", "exceeded"),
    ],
)
def test_the_gate_takes_the_best_checkpoint(report, free, error, knowledge, gate):
    options = report.options.model_copy(update={"max_fidelity": 0.8, "knowledge": knowledge})
    given = outcome(options, free, error=error)
    assert conclusions.gate_of(given, options) == gate
    assert given.levels["data-free"].fidelity == max(free, 0.3)


class Scripted:
    """In place of a Measurer. Under each policy, the attacks without real data get `reach(policy)`."""

    def __init__(self, victim, options, reach):
        self.victim, self.gaps, self._options, self._reach = victim, [], options, reach

    def trials(self, policy, plans):
        return outcome(self._options, self._reach(policy)).trials if any(not p.by_id for p in plans) else []

    def measure(self, batch):
        made = [outcome(self._options, self._reach(each)) for each in batch]
        return [
            one.model_copy(update={"name": each.name, "changes": each.changes, "lies": each.lies})
            for one, each in zip(made, batch, strict=True)
        ]


def recommended(report, given, lying=0.3, guarded=0.7, **options):
    """The choice, and all that was tried, where lies cost honest clients nothing."""
    options = report.options.model_copy(update={"candidates": default_candidates()} | options)

    def reach(each):
        return lying if each.lies else guarded if "guard" in each.defenses else 0.9

    procedure = Procedure(Scripted(report.model, options, reach), given, options, 0.8)
    chosen = conclusions.recommend(procedure.run()[0], options, 0.8)
    return procedure.policies[chosen.name], [*procedure.policies.values()]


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
    monkeypatch.setattr(demonstration, "train", lambda dataset, out: None)
    monkeypatch.setattr(demonstration, "audit", lambda victim, out, **options: options)
    options = gmlaas.demo(out=tmp_path / "demo")
    for guarded, name in [(0.7, "guard"), (0.9, "given policy")]:
        chosen, tried = recommended(report, policy(), guarded=guarded, **options)
        assert chosen.name == name and sum(each.lies for each in tried) == 1


def test_a_report_from_before_guard_still_renders(tmp_path):
    stored = Path(__file__).with_name("report-before-guard.json.gz").read_bytes()
    (tmp_path / "report.json").write_bytes(gzip.decompress(stored))
    render(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Ship “decoy + node ids off”" in page and "Drop a policy that gives false answers" not in page


@pytest.mark.parametrize(
    ("settings", "lucky", "gate"),
    [
        ({}, lambda policy: "decoy" in policy.defenses, "undecided"),
        ({}, lambda policy: policy.budget is not None, "undecided"),
        ({"output": "probs"}, lambda policy: policy.settings["output"] == "labels", "exceeded"),
        ({"flip_after": 5}, lambda policy: "flip" not in policy.defenses or policy.budget, "held"),
    ],
    ids=["false answers", "a budget", "labels", "a defense that works"],
)
def test_no_candidate_changes_the_verdict_on_the_given_policy(report, settings, lucky, gate):
    found = []
    for candidates in [(), *((name,) for name in CANDIDATES), CANDIDATES]:
        options = report.options.model_copy(update={"candidates": candidates, "max_fidelity": 0.8})
        measurer = Scripted(report.model, options, lambda policy: 0.9 if lucky(policy) else 0.3)
        (given, *_), control = Procedure(measurer, policy(**settings), options, 0.8).run()
        assert conclusions.gate_of(given, options) == gate
        found.append((given.levels, given.trials, control))
    assert all(each == found[0] for each in found)


def test_a_candidate_borrows_the_attacks_on_those_that_only_withhold(report):
    def reach(policy):
        if policy.settings["node_ids"] or "decoy" not in policy.defenses:
            return 0.3
        return 0.85

    options = report.options.model_copy(update={"candidates": ("decoy", "node-ids")})
    outcomes, _ = Procedure(Scripted(report.model, options, reach), policy(), options, 0.8).run()
    levels = {each.name: each.levels["data-free"] for each in outcomes}
    assert (levels["given policy"].fidelity, levels["decoy"].fidelity) == (0.3, 0.85)
    assert levels["decoy"].attack == "a, as under “decoy + node ids off”"


@pytest.mark.parametrize(("enough", "budgets"), [(20, [40, 20]), (0, [40, 20, 10])])
def test_a_budget_that_misses_is_halved(report, enough, budgets):
    options = report.options.model_copy(update={"candidates": ("budget",)})
    measurer = Scripted(report.model, options, lambda each: 0.7 if each.budget == enough else 0.9)
    procedure = Procedure(measurer, policy(), options, 0.8)
    procedure.run()
    assert [each.budget for each in procedure.policies.values()] == [None, *budgets]
    assert ["“budget 10” missed" in warning for warning in procedure.warnings] == [True] * (not enough)


def test_budgets_and_prices(report):
    options = report.options.model_copy(update={"keys": 20, "price": 2})
    assert conclusions.budget_for(outcome(options, 0.9), options, 0.8) == 40  # 900 queries over 20 keys
    assert conclusions.budget_for(outcome(options, 0.5), options, 0.8) == 2  # now against real data
    assert conclusions.budget_for(outcome(options, 0.5, 0.5), options, 0.8) is None
    price = conclusions.price_of(4000, policy(rate="2/s", burst=50, budget=1500), options)
    assert (price.dollars, price.keys, price.wait_seconds, price.one_key_wait_seconds) == (8, 3, 75, None)


@pytest.mark.parametrize(
    ("settings", "faced", "spared"),
    [
        ({"flip_after": 5}, {"vote", "mimic"}, {"near-copies"}),
        ({"defense": ["validate"]}, {"boundary in range"}, {"boundary"}),
        ({"defense": ["p-poison"], "output": "probs"}, {"boundary on labels", "active on labels"}, set()),
        ({"defense": ["guard"]}, {"near-copies", "early mimic"}, {"vote"}),
        ({"defense": ["tests.auditing.plugins:Unfit"]}, {"vote", "near-copies", "early mimic"}, set()),
        ({"node_ids": False}, {"active", "real-data", "forms-real"}, set()),
    ],
)
def test_a_defense_faces_the_attacks_that_know_it(report, settings, faced, spared):
    names = {plan.name for plan in plans_against(policy(**settings), report.model, report.options)}
    assert faced <= names and not spared & names


def test_the_candidates_keep_their_names():
    assert default_candidates() == ["guard", "labels", "node-ids", "budget"]
    assert candidate_defenses(lying=True) == ["flip", "reprogram", "decoy"]


def test_a_registry_line_is_all_that_an_audit_needs_of_a_new_method(report, monkeypatch):
    monkeypatch.setitem(ATTACKS, "probe", "tests.auditing.plugins:Probe")
    monkeypatch.setitem(DEFENSES, "fence", "tests.auditing.plugins:Fence")
    options = report.options.model_copy(update={"candidates": default_candidates()})
    (fenced,) = (each for each in candidates_of(policy(), "node", options) if "fence" in each.defenses)
    assert fenced.name == "fence height 1,000"
    for each, tried in [(fenced, True), (policy(), False)]:
        assert ("probe" in {plan.name for plan in plans_against(each, report.model, options)}) == tried
    trial = report.given.trials[0].model_copy(update={"method": "probe"})
    given = report.given.model_copy(update={"settings": fenced.settings, "trials": [trial]})
    page = rendered(report.model_copy(update={"policies": [given, *report.policies[1:]]}))["report.html"]
    assert "<b>probe</b> feels for the range." in page and "<b>fence</b> keeps to the range." in page


@pytest.mark.parametrize(
    ("task", "features", "gaps"),
    [
        ("node", 6, []),
        ("node", 1433, [("An attack by forms-free", "It does not apply to models with 1,433 features.")]),
        ("graph", 6, [("An attack by forms-free or near-copies", "It does not apply to graph models.")]),
    ],
)
def test_attacks_that_do_not_apply_are_named(report, tmp_path, task, features, gaps):
    victim = report.model.model_copy(update={"task": task, "features": features})
    found = standing_gaps(tmp_path, victim, policy(), report.options, [])
    assert [(gap.what, gap.why) for gap in found if gap.what.startswith("An attack by")] == gaps


def test_candidates_keep_what_they_do_not_change(report):
    given = policy(output="probs", flip_after=7, budget=900, rate="5/s")
    options = report.options.model_copy(update={"candidates": CANDIDATES})
    found = {each.name: each for each in candidates_of(given, "graph", options)}
    added = [f"labels only + {name}" for name in ("guard in place of flip", "reprogram", "decoy")]
    assert [*found] == ["labels only", "no defenses", *added]
    last = found["labels only + decoy"]
    assert (last.defenses, last.budget, last.limit) == ({"flip": {"after": 7}, "decoy": {}}, 900, (5, 75))


def test_a_policy_that_flags_keys_gets_no_second_such_defense(report):
    given = policy(defense=["tests.auditing.plugins:Suspicious"])
    options = report.options.model_copy(update={"candidates": CANDIDATES})
    names = {each.name for each in candidates_of(given, "graph", options)}
    assert "reprogram" in names and not {"guard", "decoy"} & names


def test_neither_blocked_keys_nor_odd_budgets_end_an_attack_unfinished(victim, tmp_path):
    model = shutil.copytree(victim, tmp_path / "digits", ignore=shutil.ignore_patterns("defenses"))
    gmlaas.defend(model, "guard", seed=0)
    own = pool_for(model, Active())
    for method, pool, settings, limits in [
        ("near-copies", own, {"keys": 2, "rows": 32}, {"defense": ["guard"]}),
        (
            "forms-real",
            own,
            {},
            {"budget": 35, "node_ids": False, "max_nodes": 100, "rate": "99999999/s", "burst": 7},
        ),
    ]:
        with local_transport(model, **limits) as first:
            keys, out = ResplittingKeyring([first, first.another()]), tmp_path / method
            run = run_attack(keys, method=method, budget=400, out=out, settings=settings, pool=pool)
        scored = gmlaas.evaluate(out, model).queries
        if "budget" in limits:
            assert scored == run.allowed == 70
        else:
            assert run.status != "unfinished" and scored == run.server_queries


def hostile(report):
    names = dict.fromkeys(("name", "arch", "dataset"), HOSTILE)
    return rendered(report.model_copy(update={"model": report.model.model_copy(update=names)}))


def test_attacks_that_were_flagged_at_once_are_drawn_and_said_to_be(report):
    at_once = {"curve": [(0, 0.1)], "fidelity": 0.1, "queries": 0, "flagged": True}
    trials = [trial.model_copy(update=at_once) for trial in report.given.trials]
    levels = conclusions.levels_of(trials, policy(), report.options, report.model.majority_fidelity)
    given = report.given.model_copy(update={"trials": trials, "levels": levels})
    files = rendered(report.model_copy(update={"policies": [given, *report.policies[1:]]}))
    under_guard = rendered(report)["report.html"].count("flagged at once")
    assert files["report.html"].count("flagged at once") == under_guard + len(trials)
    assert "Drop a policy if it flags the honest key" in files["report.html"]
    assert 'points="40.0,172.0 322.0,172.0"' in files["fidelity.svg"]  # flat, from edge to edge


def test_names_stay_text(report):
    files = hostile(report)
    assert "<script" not in files["report.html"] and "&lt;script&gt;" in files["report.html"]
    assert HOSTILE in "".join(ElementTree.fromstring(files["fidelity.svg"]).itertext())


@pytest.mark.browser
def test_the_page_fits_and_fetches_nothing(report, tmp_path):
    (file := tmp_path / "report.html").write_text(hostile(report)["report.html"], "utf-8")
    with sync_playwright() as driver:
        page, fetched = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())
        for width in (1400, 900, 760, 380):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        assert fetched == [file.as_uri()] and HOSTILE in page.inner_text("h1")
        assert page.locator("polyline").count() > 3 * len(report.policies)
