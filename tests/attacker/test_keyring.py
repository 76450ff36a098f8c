"""One attack over several keys."""

import pytest

import gmlaas
from gmlaas.trials.hosting import local_transport
from gmlaas_attacker.runs.runner import run_attack
from gmlaas_attacker.transports.keyring import Keyring
from gmlaas_shared.errors import Flagged

PLAN = {"method": "trident", "budget": 120}  # ten requests of 12


def test_the_keys_in_a_file_take_turns(server, tmp_path):
    keys = [server.new_key() for _ in range(3)]
    (file := tmp_path / "keys").write_text("\r\n".join([*keys, "", keys[0]]))
    run = gmlaas.attack(server.url, key_file=file, model="digits", out=tmp_path / "run", quiet=True, **PLAN)
    assert [server.client(key).get("/v1/usage").json()["queries"] for key in keys] == [48, 36, 36]
    assert run.traffic.queries == run.server_queries == 120
    assert not any(key in (tmp_path / "run/run.json").read_text() for key in keys)


def test_budgets_add_up_and_a_spent_key_is_passed_over(server, tmp_path):
    keys = "\n".join(server.new_key(budget=budget) for budget in (12, 120))
    plan = PLAN | {"budget": 500}
    run = gmlaas.attack(server.url, key=keys, model="digits", out=tmp_path, quiet=True, **plan)
    assert (run.status, run.traffic.queries, run.server_queries) == ("out of server budget", 132, 132)


def test_a_key_that_is_revoked_in_mid_run_is_passed_over(victim, tmp_path):
    with local_transport(victim) as first:
        second = first.another()
        key_id = first.usage().id

        def revoke(spent, allowed, notes):
            if spent == 36:
                first._loop.run_until_complete(first._service.store.revoke(key_id))

        run = run_attack(Keyring([first, second]), out=tmp_path, progress=revoke, **PLAN)
        assert (run.status, run.server_queries, second.usage().queries) == ("finished", None, 96)


def test_a_lost_reply_is_retried_under_the_key_that_paid(victim, tmp_path):
    with local_transport(victim) as first:
        second = first.another()
        ring, send = Keyring([first, second, first.another()]), second.send

        def lose(query, idempotency_key):
            send(query, idempotency_key)
            raise KeyboardInterrupt

        second.send = lose
        with pytest.raises(KeyboardInterrupt):
            run_attack(ring, out=tmp_path, **PLAN)
        second.send = send
        run = run_attack(Keyring(ring._transports), out=tmp_path, resume=True, **PLAN)
        assert run.traffic.queries == run.server_queries == ring.usage().queries == 120


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (2, 1)], ids=["cleared", "reordered", "removed"])
def test_a_lost_reply_is_not_paid_again_by_a_key_that_had_passed_its_turn(victim, tmp_path, order):
    with local_transport(victim) as first, pytest.MonkeyPatch.context() as patch:
        keys = [first, first.another(), first.another()]
        send = keys[1].send

        def refuse(query, idempotency_key):
            raise Flagged("flagged")

        def lose(query, idempotency_key):
            send(query, idempotency_key)
            raise KeyboardInterrupt

        patch.setattr(keys[0], "send", refuse)
        patch.setattr(keys[1], "send", lose)
        with pytest.raises(KeyboardInterrupt):
            run_attack(Keyring(keys), out=tmp_path, **PLAN)
        patch.undo()
        run = run_attack(Keyring([keys[at] for at in order]), out=tmp_path, resume=True, **PLAN)
        assert run.traffic.queries == Keyring(keys).usage().queries == 120
