"""Released runs, the Redis state that they left, and an experiment's record."""

import json

import pytest

import gmlaas
from gmlaas.experiments import _is_current
from gmlaas.experiments.cell import read_record


def assert_holds(now, then, where="the record", rel=1e-4):
    """Every field that there was has its value still. There may be more."""
    if isinstance(then, dict):
        for name, value in then.items():
            assert_holds(now[name], value, name, rel)
    elif isinstance(then, list):
        for own, value in zip(now, then, strict=True):
            assert_holds(own, value, where, rel)
    else:
        assert now == (pytest.approx(then, rel=rel) if isinstance(then, float) else then), where


def without_wording(account):
    """The signals of that release's detector are now counted under one name."""
    suspicions = [
        suspicion | {"why": None, "reasons": sum(reason["items"] for reason in suspicion["reasons"])}
        for suspicion in account["suspicions"]
    ]
    return account | {"suspicions": suspicions}


@pytest.mark.parametrize("run", ["finished", "unfinished"])
def test_a_run_gets_the_same_scores(stored, expected, run):
    scores = gmlaas.evaluate(stored / run, stored / "node")
    assert_holds(scores.model_dump(mode="json"), expected["scores"][run])


@pytest.mark.redis
def test_the_marks_give_the_same_verdicts(stored, expected, old_redis):
    verdicts = gmlaas.verify(stored / "finished", stored / "node", redis=old_redis)
    # Some items have equal scores. Rounding decides their ranks, and each swap moves a p-value a little.
    found = [verdict.model_dump(mode="json") for verdict in verdicts]
    assert_holds(found, expected["store"]["verdicts"], rel=1e-3)


@pytest.mark.redis
def test_keys_keep_their_accounts_and_a_run_resumes_without_paying_twice(
    stored, expected, old_redis, start_server, monkeypatch
):
    store, plan = expected["store"], expected["plan"]
    monkeypatch.setenv("GMLAAS_DEFENSES", json.dumps(store["policy"]["defenses"]))
    defenses = [f"--defense={name}" for name in store["policy"]["defense"]]
    server = start_server("--model", stored / "node", "--redis", old_redis, "--rate", "off", *defenses)

    with gmlaas.Keys(server.url, admin_key_file=server.admin_key_file) as admin:
        for account in store["accounts"]:
            now = admin.show(account["name"]).model_dump(mode="json")
            assert_holds(without_wording(now), without_wording(account))
        with server.client(store["keys"]["revoked"]) as client:
            assert client.get("/v1/usage").status_code == 401

        assert 0 < admin.show("unfinished").queries < plan["budget"]
        for name in ("unfinished", "finished"):
            run = gmlaas.attack(server.url, key=store["keys"][name], out=stored / name, resume=True, **plan)
            assert run.status == "finished"
            assert admin.show(name).queries == run.traffic.queries == plan["budget"]

    curve = expected["scores"]["unfinished"]["checkpoints"]
    resumed = gmlaas.evaluate(stored / "unfinished", stored / "node").model_dump(mode="json")
    assert_holds(resumed["checkpoints"][: len(curve)], curve)
    assert resumed["queries"] == plan["budget"]


def test_an_experiments_record_is_used_whole_and_not_run_again(stored, tmp_path):
    folder = stored / "experiment"
    [then] = (json.loads(file.read_text()) for file in (folder / "cache/cells").iterdir())
    [record] = gmlaas.experiment(folder / "study.toml", out=tmp_path / "results", cache=folder / "cache")
    assert_holds(record.model_dump(mode="json"), then)
    assert [path.name for path in (folder / "cache").iterdir()] == ["cells"]  # no victim was trained


def test_an_experiments_record_of_the_old_detector_is_not_taken_for_todays(stored):
    [record] = map(read_record, (stored / "experiment/cache/cells").iterdir())
    defended = record.cell.model_copy(update={"policy": {"defense": ["decoy"]}})
    assert _is_current(record) and not _is_current(record.model_copy(update={"cell": defended}))
