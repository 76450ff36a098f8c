import asyncio
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import pytest
from filelock import FileLock

from gmlaas import GmlaasError
from gmlaas_server.metering.store import Store, account_of
from gmlaas_server.settings import exact_settings
from gmlaas_server.startup.keyfiles import provide_first_key
from gmlaas_server.startup.launch import _default_model, serve


def test_the_built_in_victims_defenses_are_fitted_when_missing_or_changed(victim, tmp_path, capsys):
    shutil.copytree(victim, tmp_path / "models/digits")

    def fits(**given):
        _default_model(exact_settings(state_dir=tmp_path, defense=["grad2"], defenses={"grad2": given}))
        return "Fitting" in capsys.readouterr().out

    assert [fits(steps=1), fits(), fits(steps="1", budget=0.5), fits(steps=2)] == [True, False, False, True]


def test_a_server_waits_for_another_that_is_making_the_built_in_victim(tmp_path, monkeypatch):
    def refuse(settings):
        raise GmlaasError("my turn")

    monkeypatch.setattr("gmlaas_server.startup.launch._default_model", refuse)
    with pytest.raises(GmlaasError, match="my turn"):
        serve(state_dir=(state := tmp_path / "new/state"))
    with ThreadPoolExecutor(1) as pool, FileLock(state / ".models.lock"):
        second = pool.submit(serve, state_dir=state)
        assert not wait([second], timeout=0.3).done
    with pytest.raises(GmlaasError, match="my turn"):
        second.result()


def test_settings_may_come_through_a_pipe(victim, start_server, tmp_path):
    os.mkfifo(pipe := tmp_path / "policy.toml")
    threading.Thread(target=pipe.write_text, args=["budget = 5"], daemon=True).start()
    assert "budget 5," in start_server("--model", victim, "--config", pipe).banner


def test_a_fit_whose_seed_anyone_can_guess_is_named_at_the_start(start_server):
    old_fit = Path(__file__).with_name("format2") / "words"
    assert (
        "decoy was fitted with a guessable seed"
        in start_server("--model", old_fit, "--defense", "decoy").banner
    )


def test_the_first_key_lives_as_long_as_its_counts(tmp_path):
    file = tmp_path / "key"

    async def story():
        store = Store(exact_settings())
        await provide_first_key(file, store)
        key = file.read_text()
        assert await provide_first_key(file, store) and file.read_text() == key

        await store.revoke((await store.find(account_of(key.strip()))).id)
        assert not await provide_first_key(file, store) and file.read_text() == key

        await provide_first_key(file, restarted := Store(exact_settings()))
        assert file.read_text() != key and await restarted.find(account_of(key.strip())) is None

        assert not await provide_first_key(file, store) and file.read_text() == key

        file.write_text("notes")
        with pytest.raises(GmlaasError, match="other than a client key"):
            await provide_first_key(file, store)
        assert file.read_text() == "notes"

    asyncio.run(story())


def test_a_taken_port_leaves_the_running_servers_key_alone(cli, server, victim):
    key = server.key_file.read_text()
    result = cli(
        "serve", "--model", victim, "--port", httpx.URL(server.url).port, "--key-file", server.key_file
    )
    assert result.returncode == 1 and result.stderr.startswith("error: cannot listen on 127.0.0.1")
    assert server.key_file.read_text() == key


READY = """
import os, signal, sys, httpx, gmlaas

def ask(url):
    key = open("key").read().strip()
    usage = httpx.get(f"{url}/v1/usage", headers={"authorization": f"Bearer {key}"}, trust_env=False)
    print("ready", url, usage.status_code, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)

gmlaas.serve(model=[sys.argv[1]], port=0, state_dir="state", key_file="key", on_ready=ask)
"""


def test_on_ready_gets_the_url_of_a_server_that_answers_its_first_key(victim, tmp_path):
    command = [sys.executable, "-c", READY, victim]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout
    assert re.search(r"^ready http://127\.0\.0\.1:[1-9]\d* 200$", output, re.MULTILINE)
