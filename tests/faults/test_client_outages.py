"""An attack through lost replies and killed processes ends as an undisturbed one does, at the same price."""

import itertools
import signal
from functools import partial

import httpx
import pytest
from tests.faults.dying import die_at
from tests.faults.processes import Command
from tests.faults.standin import Clock, listening, reply

import gmlaas
from gmlaas_attacker.runs.folder import checkpoints, read_run
from gmlaas_shared.models.folder import read_info

# Once labels are flipped, an answer depends on the key's count, so one charged twice would show.
POLICY = "--rate", "off", "--flip-after", 30


def attack(url, keys, out, budget, **more):
    return gmlaas.attack(
        url, key="\n".join(keys), out=out, budget=budget, method="trident", quiet=True, **more
    )


def command(url, keys, out, budget, **more):
    plan = "--method", "trident", "--budget", budget, "--out", out, *["--resume"] * out.exists()
    return Command(out.parent, "attack", url, *plan, GMLAAS_API_KEY="\n".join(keys), **more)


def spent(server, keys):
    return sum(server.client(key).spent() for key in keys)


def assert_as_if_undisturbed(server, keys, out, budget):
    run = read_run(out)
    assert run.status == "finished" and run.traffic.queries == run.server_queries == budget
    assert spent(server, keys) == budget
    attack(server.url, [server.new_key() for _ in keys], calm := out.with_name("calm"), budget)
    ours, theirs = (
        [read_info(path) for path in [*checkpoints(f).values(), f / "surrogate"]] for f in (out, calm)
    )
    assert ours == theirs
    stored = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert not any(key.encode() in stored for key in keys) and not list(out.rglob(".*"))


@pytest.fixture(scope="module")
def replica(launch_for_module, victim):
    return launch_for_module("--model", victim, *POLICY)


@pytest.mark.parametrize("count", [1, 3], ids=["one key", "three keys"])
def test_replies_that_a_proxy_loses_after_the_charge(replica, tmp_path, monkeypatch, count):
    clock, keys = Clock.of_the_client(monkeypatch), [replica.new_key() for _ in range(count)]
    dropped, halved = lambda whole: [], lambda whole: [whole[0][:-20]]
    gateway = [lambda whole, status=status: reply(b"<html>", status) for status in (502, 504)]
    fates = itertools.cycle([dropped, list, halved, *gateway, list, list])

    def relay(request):
        real = upstream.request(
            request.method, request.path, content=request.body, headers=request.headers.items()
        )
        kept = {name: value for name, value in real.headers.items() if name.startswith("inference")}
        whole = reply(real.content, real.status_code, **kept)
        return next(fates)(whole) if request.method == "POST" else whole

    with httpx.Client(base_url=replica.url, trust_env=False) as upstream, listening(relay) as proxy:
        run = attack(proxy.url, keys, tmp_path / "run", 180)
    assert (run.traffic.requests, len(clock.waits)) == (35, 20)
    assert_as_if_undisturbed(replica, keys, tmp_path / "run", 180)


@pytest.mark.redis
def test_ctrl_c_kill_and_a_killed_server_cost_nothing_extra(launch, store, victim, tmp_path, wait_for):
    flags = "--model", victim, "--redis", store.url, *POLICY
    server, out, budget = launch(*flags), tmp_path / "run", 2400
    keys = [server.new_key() for _ in range(2)]

    def stopped_after(queries):
        # A shell starts background jobs, such as a CI run, with Ctrl-C ignored.
        interruptible = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
        attacker = command(server.url, keys, out, budget, prepare=interruptible)
        wait_for(lambda: spent(server, keys) >= queries)
        attacker.signal(signal.SIGSTOP)
        return attacker

    (attacker := stopped_after(100)).signal(signal.SIGINT)
    attacker.signal(signal.SIGCONT)
    assert attacker.wait() == 130 and gmlaas.evaluate(out, victim).status == "unfinished"

    attacker = stopped_after(spent(server, keys) + 100)
    assert gmlaas.evaluate(out, victim).status == "unfinished"
    with pytest.raises(gmlaas.GmlaasError, match="in use by another attack"):
        attack(server.url, keys, out, budget, resume=True)
    attacker.kill()

    attacker = stopped_after(spent(server, keys) + 100)
    assert spent(server, keys) < budget
    server.kill()
    attacker.signal(signal.SIGCONT)
    server = launch(*flags, "--port", server.port)
    assert attacker.wait() == 0 and read_run(out).traffic.requests > budget / 12
    assert not any(key in log.read_text() for key in keys for log in tmp_path.glob("*.log"))
    assert_as_if_undisturbed(server, keys, out, budget)


def test_an_attacker_killed_in_each_of_its_writes_resumes(replica, victim, tmp_path):
    keys, out = [replica.new_key()], tmp_path / "run"
    for point in [
        ("gmlaas_attacker.runs.journal:Journal.finish", "", 3),  # charged, but not yet noted
        ("pathlib:Path.rename", "checkpoints", 2),  # a checkpoint half written
        ("pathlib:Path.replace", "run.json", 3),  # a checkpoint whole, but not yet recorded
        ("pathlib:Path.rename", "surrogate", 1),
    ]:
        assert command(replica.url, keys, out, 120, prepare=partial(die_at, *point)).wait() == -signal.SIGKILL
        assert gmlaas.evaluate(out, victim).status == "unfinished" and not (out / "surrogate").exists()
    attack(replica.url, keys, out, 120, resume=True)
    assert_as_if_undisturbed(replica, keys, out, 120)
