"""The audit's choices and its page, without a server."""

import gzip
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright
from tests.auditing.helpers import read_page

import gmlaas
from gmlaas import demonstration
from gmlaas.auditing.candidates import all_candidates, candidate_defenses, candidates_of, default_candidates
from gmlaas.auditing.judging import conclusions, figures
from gmlaas.auditing.measuring.suite import plans_against
from gmlaas.auditing.page import read_report, render, rendered
from gmlaas.auditing.phrases import wait
from gmlaas.auditing.policies import Policy
from gmlaas.auditing.procedure import Procedure
from gmlaas.auditing.report import AttackResult, Checkpoint, Customer, PolicyResult
from gmlaas.trials.hosting import local_transport
from gmlaas.trials.pools import pool_for
from gmlaas.trials.shortcuts import Enough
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


def run(name, *scores, knowledge="data-free", error=None):
    """With a checkpoint at 900 queries, or with real data 50, and at each doubling."""
    first = 50 if knowledge == "real data" else 900
    points = [
        Checkpoint(queries=first * 2**number, fidelity=score, balanced=score, accuracy=score)
        for number, score in enumerate(scores)
    ]
    about = {"name": name, "method": name, "settings": {}, "knowledge": knowledge, "error": error}
    return AttackResult(**about, checkpoints=points, margin=0.03, fidelity=max(scores, default=None))


def customer(refused=0, loss=0.0):
    counts = {"items": 100, "refused": refused, "over_limits": 0, "changed": 0, "flagged": False}
    return Customer(name="c", **counts, loss=loss + refused / 100, classes=[])


def outcome(report, free, real=0.95, changes=(), error=None, options=None, **served):
    """A data-free attack that ends at `free`, and one with real data."""
    options = options or report.options
    trials = [
        run("a", 0.3, 0.3, 0.3, 0.3, free),
        run("b", error=error),
        run("c", 0.5, real, knowledge="real data"),
    ]
    made = PolicyResult(
        name="+".join(changes),
        settings={},
        changes=changes,
        levels=figures.levels_of(trials, policy(), options, report.model),
        benign={},
        customers=[customer(), customer(**served)],
        listing=None,
        trials=trials,
    )
    return made.model_copy(update={"objection": conclusions.objection_to(made, [customer()] * 2, options)})


def level(report, *trials):
    return figures.level_of(trials, policy(), report.options, report.model)


@pytest.mark.parametrize(
    ("candidate", "wins"),
    [
        ({"free": 0.4}, True),
        ({"free": 0.89}, False),  # a tie, so the fewest changes
        ({"free": 0.79, "real": 1}, True),
        ({"free": 0.4, "loss": 0.03}, False),
        ({"free": 0.4, "refused": 3}, False),
        ({"free": 0.4, "error": "crashed"}, False),
    ],
)
def test_the_rule(report, candidate, wins):
    both = [outcome(report, 0.9), outcome(report, changes=["x"], **candidate)]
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
    given = outcome(report, free, error=error)
    assert conclusions.gate_of(given, options) == gate
    assert given.levels["data-free"].score == max(free, 0.3)


def test_a_peak_that_other_runs_do_not_share_is_luck(report):
    lucky = level(report, run("a", 0.9, 0.5, 0.5), run("a", 0.5, 0.9, 0.5), run("a", 0.5, 0.5, 0.9))
    assert (lucky.score, lucky.balanced.luck) == (0.5, pytest.approx(0.4)) and lucky.at(0.8).price is None
    # A defense that spoils later answers does not hide what all runs had learned by then.
    early = level(report, *[run("a", 0.5, 0.9, 0.5) for _ in range(3)])
    assert (early.score, early.balanced.luck, early.at(0.8).price.queries) == (pytest.approx(0.9), 0, 1800)


def test_a_limit_that_one_run_in_three_passes_is_undecided(report):
    mixed = level(report, run("a", 0.3, 0.48), run("a", 0.3, 0.78), run("a", 0.3, 0.82))
    assert mixed.balanced.runs == [0.48, 0.78, 0.82] and not mixed.holds(0.8) and not mixed.breaks(0.8)


def test_an_attack_that_was_lucky_once_gives_way_to_the_next(report):
    trials = [run("a", 0.75), run("b", 0.7)]
    assert figures.deciding(trials, report.model, 0.8) == {"a"}
    assert figures.deciding([*trials, run("a", 0.3), run("a", 0.3)], report.model, 0.8) == {"b"}


def test_with_two_classes_a_surrogate_that_is_always_wrong_is_a_copy(report):
    binary = report.model_copy(update={"model": report.model.model_copy(update={"classes": 2})})
    assert level(binary, run("a", 0.4, 0.1)).score == 0.9 and level(report, run("a", 0.4, 0.1)).score == 0.4


@pytest.mark.parametrize(
    ("scores", "why"),
    [
        ((0.3, 0.4, 0.5, 0.6, 0.7), None),
        ((0.3, 0.7, 0.7, 0.7, 0.7), "stopped improving"),
        ((0.2, 0.2, 0.2, 0.2, 0.3), "little better than guessing"),
        ((0.16,), "lucky guess"),
        ((0.9,), None),
    ],
)
def test_attacks_that_fail_on_the_undefended_model_prove_nothing(report, scores, why):
    found = conclusions.why_attacks_fail(level(report, run("a", *scores)), report.model, 20_000, 0.8)
    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("scores", "ends"),
    [
        ((0.5, 0.96), True),
        ((0.85, 0.855), True),
        ((0.85, 0.87), False),
        ((0.5, 0.5, 0.5), False),  # it may yet start
        ((0.5, 0.5, 0.4, 0.5), True),
        ((0.5, 0.5, 0.5, 0.52), False),
    ],
)
def test_an_attack_ends_when_it_has_nothing_left_to_learn(scores, ends):
    curve = [(point.queries, point.balanced) for point in run("a", *scores).checkpoints]
    assert Enough(goal=0.8, top=0.95, patience=5000).is_met(curve) == ends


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


def test_a_report_from_before_guard_still_renders(tmp_path):
    stored = Path(__file__).with_name("report-before-guard.json.gz").read_bytes()
    (tmp_path / "report.json").write_bytes(gzip.decompress(stored))
    render(tmp_path)
    page = read_page(tmp_path)
    assert "which turns on the defense decoy." in page and "Plain fidelity" not in page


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


def test_budgets_and_prices(report):
    options = report.options.model_copy(update={"keys": 20, "price": 2})
    assert conclusions.budget_for(level(report, run("a", 0.3, 0.9)), 20, 0.8) == 40  # of 900 queries
    assert conclusions.aim_of(outcome(report, 0.5), options, 0.8) == "real data"
    assert conclusions.aim_of(outcome(report, 0.5, 0.5), options, 0.8) is None
    price = figures.price_of(4000, policy(rate="2/s", burst=50, budget=1500), options)
    assert (price.dollars, price.keys, price.wait_seconds, price.one_key_wait_seconds) == (8, 3, 75, None)
    assert wait(price, 20) == "75 s with 20 keys"
    assert wait(figures.price_of(1908, policy(), options), 20) == "no wait, even with one key"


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


def test_the_stored_report_says_what_is_still_open():
    page = read_page(STORED)
    assert "flagged at once" in page and "the graph on your server, for $2.71" in page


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
        assert page.locator("path.steps").count() == 2 * len(report.given.levels)
        page.emulate_media(media="print")
        assert all(label.is_visible() for label in page.locator("text.end").all())


@pytest.mark.browser
def test_a_phone_shows_risk_price_and_next_step_at_once(report):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 375, "height": 667})
        page.set_content(rendered(report)["report.html"])
        box = page.locator(".advice").bounding_box()
        assert page.locator("dt").all_inner_texts()[:3] == ["Risk", "Price", "Next step"]
        assert box["y"] + box["height"] < 667
