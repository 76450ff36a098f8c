import sys

import numpy as np
import pytest

from gmlaas import GmlaasError
from gmlaas.trials.hosting import local_transport
from gmlaas_server.defenses import DEFENSES, Context, build_defense
from gmlaas_shared.query import Query

RANDOM = np.random.default_rng(0)
X, LOGITS = RANDOM.random((4000, 3), "f4"), RANDOM.random((4000, 5), "f4")


def flip(rows=slice(None), start=0, secret=b"s", **settings):
    return build_defense("flip", settings).filter(Query(X[rows]), LOGITS[rows].copy(), Context(start, secret))


def test_flipping_starts_at_the_very_query_past_the_threshold():
    changed = flip(start=7, after=10, prob=1).argmax(1) != LOGITS.argmax(1)
    assert not changed[:3].any() and changed[3:].all()


def test_flips_have_the_stated_rate_and_spread_over_the_other_classes():
    flipped = flip(prob=0.3)
    shares = np.bincount((flipped.argmax(1) - LOGITS.argmax(1)) % 5) / 4000
    np.testing.assert_allclose(shares, [0.7, 0.075, 0.075, 0.075, 0.075], atol=0.02)
    assert (np.sort(flipped) == np.sort(LOGITS)).all()


def test_flips_follow_the_item_and_the_secret_only():
    assert (flip(slice(None, None, -2), start=99) == flip()[::-2]).all()
    assert (flip(secret=b"other") != flip()).any()
    context, zero = Context(0, b"s"), np.zeros((1, 3), "f4")
    assert (context.draws(Query(zero)) == context.draws(Query(-zero))).all()
    for x in (None, X):
        forward, backward, other = context.draws(Query(x, pairs=np.array([[1, 2, 1], [2, 1, 3]])))
        assert (forward == backward).all() and (forward != other).all()
    one, same, other = context.draws(Query(X[[0, 1, 1, 0, 2]], batch=np.array([0, 0, 1, 1, 2])))
    assert (one == same).all() and (one != other).all()


def test_a_users_own_defense_is_named_by_its_path(victim, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from gmlaas_server.defenses import Defense\n"
        "class Always(Defense):\n"
        "    label: int\n"
        "    def filter(self, query, logits, context):\n"
        "        logits[:, self.label] = 1e3\n"
        "        return logits\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    with local_transport(
        victim, defense=["mine:Always"], defenses={"mine:Always": {"label": 4}}
    ) as transport:
        assert transport.send(Query(nodes=np.arange(3)), "a")[0].labels.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("name", "cause"), [("moat", "choose from flip"), ("absent:X", "cannot load"), ("os:sep", "subclass")]
)
def test_an_unknown_defense_is_named(name, cause):
    with pytest.raises(GmlaasError, match=cause):
        build_defense(name, {})


def test_the_traits_by_which_an_audit_chooses_attacks_and_candidates():
    built = {name: build_defense(name, {}) for name in DEFENSES}

    def having(trait):
        return {name for name, defense in built.items() if getattr(defense, trait)}

    assert having("judges_keys") == {"guard", "decoy", "prada", "adage"}
    assert having("randomised") == {"flip", "prada", "adage", "dawn", "randp", "meco"}
    assert having("checks_range") == {"validate"}
    assert built.keys() - having("lies") == {"guard", "validate", "round", "top-k", "dawn", "tiebreak"}
    assert having("traces") == {"dawn", "tiebreak"}
    candidates = {name: defense.as_candidate(2500) for name, defense in built.items()}
    tried = {name: settings for name, settings in candidates.items() if settings is not None}
    as_they_are = ["guard", "tiebreak", "decoy", "reprogram", "round"]
    assert tried == {"flip": {"after": 250}} | {name: {} for name in as_they_are}


@pytest.mark.parametrize("name", DEFENSES)
def test_a_defense_describes_itself_and_every_setting(name):
    kind = type(build_defense(name, {}))
    assert vars(kind)["summary"][0].islower()  # its own, in words that follow its name
    assert [setting for setting, field in kind.model_fields.items() if not field.description] == []
