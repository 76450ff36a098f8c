"""`gmlaas attack` and `gmlaas keys` against servers that are broken, or mean harm."""

import gzip
import itertools
import logging
import re
import time
import traceback
from contextlib import ExitStack

import numpy as np
import pytest
from tests.faults.standin import Clock, listening, reply

import gmlaas
from gmlaas.cli import app
from gmlaas_attacker.runs.folder import read_run
from gmlaas_shared.protocol import codec, connection

KEY = "sk-0123456789-not-for-logs"
ESCAPES = "\x1b[2J\x1b]0;owned\x07\x9b31m\r\n\u202e"
LIMITS = {"max_rows": 2, "max_nodes": 100, "max_edges": 100, "max_body_bytes": 10**6}
CARD = {"name": "m", "task": "node", "features": 4, "feature_range": [0, 1], "classes": 3, "output": "labels"}
USAGE = {"id": "k", "name": "n", "queries": 0, "requests": 0, "throttled": 0, "revoked": False}
USAGE |= dict.fromkeys(["remaining", "budget", "rate", "burst"])
SUSPICION = {"key_id": "k", "model": "m", "action": "log", "level": 1, "flagged": True, "flagged_at": 1}
SUSPICION |= {"items": 1, "recent_items": 1, "reasons": [], "why": ""}
REPORT = USAGE | {"status": "flagged", "trusted": False, "created": 1, "last_used": None, "altered": 0}
REPORT |= {
    "limits": {"budget": "off", "rate": "off", "burst": None, "own": []},
    "hours": [],
    "suspicions": [],
}
OK = b"HTTP/1.1 200 OK\r\n"
BOMB = gzip.compress(bytes(10**7))


def cards(**changes):
    return reply({"models": [CARD | {"limits": LIMITS} | changes]})


def answer(**tensors):
    arrays = {name: np.array(values) for name, values in tensors.items()}
    body, headers = codec.encode({}, "outputs", arrays, arrays)
    return reply(body, **headers)


def described(name="labels", datatype="INT64", shape=(2,), data=(0, 1)):
    return reply({"outputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}]})


def key_list(suspicion=(), **changes):
    report = REPORT | {"suspicions": [SUSPICION | dict(suspicion)]} | changes
    return reply({"keys": [report], "total": 1, "counts": {"flagged": 1}, "now": 2})


def endless(first, piece, pause=0):
    return lambda: itertools.chain([first], (time.sleep(pause) or piece for _ in itertools.count()))


def in_turn(*replies):
    return itertools.chain(replies, itertools.repeat(replies[-1])).__next__


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return Clock.of_the_client(monkeypatch)


@pytest.fixture
def serve():
    """A sound server, but for the routes given, each by the end of its path."""
    sound = {
        "v2": reply({"extensions": ["binary_tensor_data"]}),
        "models": cards(),
        "usage": reply(USAGE),
        "infer": answer(labels=[0, 1]),
        "keys": key_list(),
    }
    with ExitStack() as stack:

        def start(host="127.0.0.1", **routes):
            def respond(request):
                found = (sound | routes).get(
                    request.path.partition("?")[0].rpartition("/")[2], reply({}, 404)
                )
                return found() if callable(found) else found

            return stack.enter_context(listening(respond, host))

        yield start


@pytest.fixture
def command(monkeypatch, capsys, caplog, tmp_path):
    """Run a command, and return its error or else its output, having searched all that it left behind."""
    monkeypatch.setenv("GMLAAS_API_KEY", KEY)
    monkeypatch.setenv("GMLAAS_ADMIN_KEY", KEY)
    caplog.set_level(logging.INFO)

    def run(*arguments, secret=KEY):
        failure = trace = ""
        try:
            app(list(map(str, arguments)), standalone_mode=False)
        except gmlaas.GmlaasError as error:
            failure, trace = f"error: {error}", "".join(traceback.format_exception(error))
        shown = "".join(capsys.readouterr())
        assert failure.isprintable() and len(failure) < 600 and shown.replace("\n", "").isprintable()
        files = [file.read_bytes().decode("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
        assert not any(secret[4:16] in text for text in [trace, shown, caplog.text, *files])
        return failure or shown

    return run


@pytest.fixture
def attack(command, tmp_path):
    plan = "--method", "random-graph", "--budget", 4, "--out", tmp_path / "run"
    return lambda *arguments, **options: command("attack", *arguments, *plan, **options)


def sent(server):
    return sum(request.method == "POST" for request in server.requests)


BAD_ANSWERS = {
    "too few": (answer(labels=[0]), r"expected labels of shape \[2\]"),
    "transposed": (answer(labels=[[0, 1]]), r"got .*int64\[1, 2\]"),
    "narrow scores": (answer(out=[[0.5, 0.5]] * 2), r"scores of shape \[2, 3\]"),
    **{
        f"label {label}": (answer(labels=[0, label]), "not a whole number from 0 to 2")
        for label in (3, -1, 0.5, np.nan, np.inf)
    },
    "text": (described(datatype="BYTES"), "datatype 'BYTES'"),
    "strings": (described(data=["0", "1"]), "only INT64 integers"),
    "vast shape": (described(shape=[2**31 - 1] * 2), "but its data has shape"),
    "a page": (reply(b"<html>"), "not valid JSON"),
    "deep": (reply(b"[" * 10**5), "JSON"),
    "echo in a name": (described(name=ESCAPES + KEY, shape=[3]), r"\[key\] has shape"),
}


@pytest.mark.parametrize(("bad", "cause"), BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_a_malformed_answer_is_named_and_not_asked_for_again(serve, attack, bad, cause):
    server = serve(infer=bad)
    assert re.search(f"sent a malformed answer: .*{cause}", attack(server.url)) and sent(server) == 1


@pytest.mark.parametrize(
    ("probs", "cause"),
    [
        ({"probs": [[np.nan] * 3] * 2}, "not finite"),
        ({"probs": [[np.inf] * 3] * 2}, "not finite"),
        ({"probs": [[1, 0, 0]] * 2}, "and scores of shape"),
        ({}, "and scores of shape"),
    ],
)
def test_scores_that_go_bad_in_mid_run_leave_a_run_that_resumes(serve, attack, probs, cause):
    sound = answer(labels=[0, 1], probs=np.eye(2, 3))
    server = serve(models=cards(output="probs"), infer=in_turn(sound, answer(labels=[0, 1], **probs), sound))
    assert re.search(f"{cause}.*--resume continues", attack(server.url))
    assert "finished: 4 queries" in attack(server.url, "--resume") and sent(server) == 3


BAD_DESCRIPTIONS = {
    "features": ({"models": cards(features=10**12)}, "1,000,000,000,000 features, where the client's limit"),
    "classes": ({"models": cards(classes=10**9)}, "1,000,000,000 classes"),
    "both": ({"models": cards(features=60_000, classes=1000)}, "features times classes"),
    "links": ({"models": cards(task="link")}, "3 classes"),
    "name": ({"models": cards(name="m" * 10**5)}, "characters in its name"),
    "wide range": ({"models": cards(feature_range=[0, 1e300])}, "feature range"),
    "falling range": ({"models": cards(feature_range=[1, 0])}, "feature range"),
    "magnitude": ({"models": cards(limits=LIMITS | {"max_magnitude": "NaN"})}, "negative or absurd"),
    "edges": ({"models": cards(limits=LIMITS | {"max_edges": "9" * 400})}, "negative or absurd"),
    "no room": ({"models": cards(limits=LIMITS | {"max_body_bytes": 1})}, "does not fit the server's limits"),
    "task": ({"models": cards(task=KEY)}, "malformed card: task"),
    "no models": ({"models": reply({"models": []})}, "publishes no card"),
    "a list": ({"v2": reply([])}, "does not speak the Open Inference Protocol"),
    "deep": ({"models": reply(b"[" * 1000 + b"]" * 1000)}, "did not answer /v1/models with JSON"),
    "usage": ({"usage": reply(USAGE | {"queries": KEY})}, "malformed usage: queries"),
    "remaining": ({"usage": reply(USAGE | {"remaining": -5})}, "negative or absurd"),
}


@pytest.mark.parametrize(("routes", "cause"), BAD_DESCRIPTIONS.values(), ids=BAD_DESCRIPTIONS)
def test_an_absurd_card_or_usage_is_refused_before_any_query(serve, attack, tmp_path, routes, cause):
    server = serve(**routes)
    assert cause in attack(server.url)
    assert not sent(server) and not any(tmp_path.iterdir())


BAD_HTTP = {
    "escapes": (reply({"error": ESCAPES + "x" * 10**4}, 500), "answered 500: [2J]0;owned31mxxx"),
    "echo": (reply({"error": f"bad key {KEY}"}, 401), "answered 401: bad key [key]"),
    "echo cut short": (reply({"error": "x" * 440 + KEY * 9}, 400), "x[key]"),
    "echo split": (reply({"error": f"{KEY[:2]}\x00{KEY[2:]}"}, 400), "400: [key]"),
    "echo as status": ([f"HTTP/1.1 500 {KEY}\r\n\r\n".encode()], "500: [key]"),
    "echo as garbage": ([f"{KEY}\r\n\r\n".encode()], "cannot reach"),
    "echo split as garbage": ([f"{KEY[:2]}\x00{KEY[2:]}\r\n\r\n".encode()], "cannot reach"),
    "hangs up": ([], "cannot reach"),
    "503": (reply({"error": "down"}, 503, Retry_After=0), "answered 503: down"),
    "503 for a year": (reply({}, 503, Retry_After=3 * 10**7), "answered 503"),
    "429 at once": (reply({}, 429, Retry_After=0), "answered 429"),
    "429 unreadable": (reply({}, 429, Retry_After="soon"), "answered 429"),
    "429 for ever": (reply({}, 429, Retry_After="9" * 5000), "will not wait"),
    "429 by date": (reply({}, 429, Retry_After="Fri, 31 Dec 9999 23:59:59 GMT"), "will not wait"),
    "huge": (endless(OK + b"Content-Length: 99999999999\r\n\r\n", b" " * 2**16), "a reply of over 8,3"),
    "endless": (
        endless(OK + b"Transfer-Encoding: chunked\r\n\r\n", b"ffff\r\n%65535d\r\n" % 0),
        "of over 8,3",
    ),
    "negative chunk": (
        endless(OK + b"Transfer-Encoding: chunked\r\n\r\n-1\r\n", b" " * 2**16),
        "illegal chunk header",
    ),
    "endless header": (endless(OK + b"X-Long: ", b"x" * 2**16), "Receive buffer too long"),
    "endless bomb": (endless(OK + b"Content-Encoding: gzip\r\n\r\n", BOMB * 9), "a reply of over 8,3"),
    "cut short": ([OK + b"Content-Length: 99\r\n\r\n{}"], "received 2 bytes, expected 99"),
    "bomb": (reply(gzip.compress(BOMB), Content_Encoding="gzip, gzip"), "compressed"),
}


@pytest.mark.parametrize(("bad", "cause"), BAD_HTTP.values(), ids=BAD_HTTP)
def test_attack_and_keys_give_up_within_two_minutes(serve, attack, command, clock, bad, cause):
    server = serve(infer=bad, keys=bad)
    for run in (lambda: attack(server.url), lambda: command("keys", "list", "--url", server.url)):
        clock.waits.clear()
        assert cause in run()
        assert sum(clock.waits) <= 120 and all(wait >= 1 for wait in clock.waits)


@pytest.mark.parametrize(
    "drip",
    [
        endless(OK + b"\r\n", b" ", 0.01),
        endless(OK + b"X-Slow: ", b"x", 0.01),
        endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n", 0.01),
        endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 1000),
        endless(OK + b"Transfer-Encoding: chunked\r\n\r\n1;", b"x", 0.01),
    ],
    ids=["body", "headers", "interim replies", "a flood of them", "chunk header"],
)
def test_a_reply_that_drips_is_cut_off(serve, command, monkeypatch, drip):
    monkeypatch.setattr(connection, "REPLY_SECONDS", 0.3)
    error = command("keys", "list", "--url", serve(keys=drip).url)
    assert "did not finish its reply within 0.3 s" in error


def test_throttling_and_outages_that_alternate_end_too(serve, attack, clock):
    server = serve(infer=itertools.cycle([reply({}, 429, Retry_After=60), reply({}, 503)]).__next__)
    assert "still throttled after 10 waits" in attack(server.url) and clock.waits == [60, 1] * 10


@pytest.mark.parametrize("seconds", [72, 3600, 86_400], ids=["100/h", "2/h", "2/day"])
def test_an_honest_slow_rate_is_waited_out(serve, attack, clock, seconds):
    replies = itertools.cycle([reply({}, 429, Retry_After=seconds), answer(labels=[0, 1])])
    assert "finished: 4 queries" in attack(serve(infer=replies.__next__).url)
    assert clock.waits == [seconds] * 2


FLAGGED = {"type": "urn:gmlaas:flagged", "title": "Forbidden", "status": 403, "detail": "ask the operator"}


@pytest.mark.parametrize("answered", [0, 1])
def test_a_flagged_key_ends_the_attack_without_an_error(serve, attack, tmp_path, answered):
    sound = answer(labels=[0, 1])
    server = serve(infer=in_turn(*[sound] * answered, reply(FLAGGED, 403), sound))
    shown = attack(server.url)
    assert f"flagged: {2 * answered} queries" in shown and "the server flagged the key" in shown
    assert (tmp_path / "run/surrogate").is_dir() and sent(server) == answered + 1
    assert "finished: 4 queries" in attack(server.url, "--resume") and sent(server) == 3


@pytest.mark.parametrize("body", [b"<html>", {"error": "flagged"}, FLAGGED | {"type": "about:blank"}])
def test_a_403_of_another_type_is_an_error(serve, attack, body):
    assert re.match("error: .* answered 403", attack(serve(infer=reply(body, 403)).url))


def test_a_throttle_too_long_to_wait_for_leaves_a_surrogate(serve, attack, clock, tmp_path):
    sound = answer(labels=[0, 1])
    server = serve(infer=in_turn(sound, reply({}, 429, Retry_After=10**6), sound))
    assert re.match("error: will not wait 1,000,000 s.*--resume continues", attack(server.url))
    assert read_run(tmp_path / "run").status == "throttled" and (tmp_path / "run/surrogate").is_dir()
    assert "finished: 4 queries" in attack(server.url, "--resume") and not clock.waits


def test_a_key_that_is_throttled_too_long_passes_its_turn(serve, attack, monkeypatch):
    monkeypatch.setenv("GMLAAS_API_KEY", f"{KEY}\nsecond-key")
    server = serve(infer=in_turn(reply({}, 429, Retry_After=10**6), answer(labels=[0, 1])))
    assert "finished: 4 queries" in attack(server.url)
    keys = [request.headers["authorization"] for request in server.requests if request.method == "POST"]
    assert keys == [f"Bearer {KEY}", "Bearer second-key", "Bearer second-key"]


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_redirects_are_not_followed(serve, attack, command, status):
    elsewhere = serve()
    away = reply({}, status, Location=f"{elsewhere.url}/?key={KEY}")
    server = serve(infer=away, keys=away)
    for error in (attack(server.url), command("keys", "list", "--url", server.url)):
        assert f"a redirect, which is not followed, to {elsewhere.url}/?key=[key]" in error
    assert not elsewhere.requests


def test_a_proxy_in_the_environment_never_reads_the_key(serve, attack, command, monkeypatch):
    proxy, server = serve(), serve("127.0.0.2")  # an address that the client takes for another machine's
    for name in ("http", "https", "all"):
        monkeypatch.setenv(f"{name}_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert "finished" in attack(server.url) and "flagged" in command("keys", "list", "--url", server.url)
    assert not proxy.requests

    secure = server.url.replace("http", "https")
    assert "cannot reach" in command("keys", "list", "--url", secure)
    [tunnel] = proxy.requests
    assert tunnel.method == "CONNECT" and KEY not in str(tunnel) + str(tunnel.headers)
    monkeypatch.setenv("https_proxy", f"ftp://user:{KEY}@127.0.0.1")
    assert "cannot use the proxy" in command("keys", "list", "--url", secure)


def test_a_key_echoed_in_a_card_a_usage_or_a_list_is_not_kept(serve, attack, command, tmp_path):
    echo = ESCAPES + KEY
    usage, keys = reply(USAGE | {"id": echo}), key_list({"why": echo}, id=echo, name=echo)
    server = serve(models=cards(name=echo), usage=usage, keys=keys, revoke=reply(REPORT | {"id": echo}))
    assert "finished" in attack(server.url) and "[key]" in (tmp_path / "run/run.json").read_text()
    for arguments in (["list"], ["list", "--json"], ["revoke", "[2J]0;owned31m[key]"]):
        assert "owned31m[key]" in command("keys", *arguments, "--url", server.url)


@pytest.mark.parametrize(
    "form",
    [
        "{url}/?key={key}",
        "{url}#{key}",
        "{url}/{key}",
        "http://user:{key}@{host}",
        "http://{key}@{host}",
        "http://127.0.0.1:{key}",
        "{key}",
    ],
)
def test_a_key_in_the_url_is_refused_and_not_repeated(serve, attack, command, form):
    server, key = serve(), "gml_" + "Zq7" * 14
    url = form.format(url=server.url, host=server.url.removeprefix("http://"), key=key)
    for error in (attack(url, secret=key), command("keys", "list", "--url", url, secret=key)):
        assert "the server URL must" in error
    assert not server.requests


@pytest.mark.parametrize(
    ("action", "bad", "cause"),
    [
        ("list", reply([]), "Input should be"),
        ("list", reply({"keys": [{}]}), "keys.0.id: Field required"),
        ("list", key_list({"level": "NaN"}), "level"),
        ("list", key_list({"flagged_at": 1e300}), "flagged_at"),
        ("create", reply(REPORT | {"key": None}), "key: Input should be"),
        ("create", reply(REPORT | {"key": "two words"}), "key: String should match"),
    ],
)
def test_keys_names_a_malformed_reply(serve, command, action, bad, cause):
    assert re.search(f"malformed reply: .*{cause}", command("keys", action, "--url", serve(keys=bad).url))
