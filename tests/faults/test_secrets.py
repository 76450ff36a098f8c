"""What a client's key opens, and where keys and passwords must never appear."""

import re
import socket

import httpx
import pytest
from benchmarks.stack import RedisServer, compose_settings, free_port, nginx
from fastapi.routing import iter_route_contexts
from tests.faults.processes import ADMIN_KEY, Caller, Command

from gmlaas_server.http.app import create_app
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings

PAGE = ["api.js", "dialog.js", "index.html", "page.css", "page.js", "table.js", "text.js"]
# A route in neither list must need the admin key, so a new one is closed until it is listed here.
OPEN = {"/openapi.json", "/docs", "/docs/start.js", "/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css"}
OPEN |= {"/admin", "/admin/"} | {f"/admin/{name}" for name in PAGE}
OPEN |= {"/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/{name}/ready"}
OPEN |= {"/v2/models/{name}/versions/1/ready"}
FOR_CLIENTS = {"/v1/models", "/v1/models/{name}", "/v1/models/{name}/predict", "/v1/usage"}
FOR_CLIENTS |= {"/v2/models/{name}", "/v2/models/{name}/infer"}
FOR_CLIENTS |= {"/v2/models/{name}/versions/1", "/v2/models/{name}/versions/1/infer"}
PASSWORD = "Swordfish"


@pytest.fixture(scope="module")
def server(launch_for_module, victim):
    return launch_for_module("--model", victim, "--flip-after", 1, "--flip-prob", 1)


@pytest.fixture(scope="module")
def routes(victim):
    """Each method and path of the application, in the schema or not."""
    app = create_app(Service(exact_settings(model=[victim])), ADMIN_KEY)
    return [(method, each.path) for each in iter_route_contexts(app.routes) for method in each.methods]


def test_every_route_needs_its_kind_of_key_and_shows_no_other_client(server, routes):
    assert {path for _, path in routes} > OPEN | FOR_CLIENTS | {"/metrics"}
    neighbour, client, revoked = server.client(name="the neighbour"), server.client(), server.client()
    neighbour.ask(range(7)).raise_for_status()
    theirs = neighbour.get("/v1/usage").json()
    server.admin.post(f"/admin/keys/{revoked.get('/v1/usage').json()['id']}/revoke").raise_for_status()
    nobody, by_id = httpx.Client(base_url=server.url, trust_env=False), server.client(theirs["id"])
    hints = dict.fromkeys(["id", "key_id", "account", "name"], theirs["id"])

    def keys():
        """As the operator sees them, but for the callers' tallies of their own refused requests."""
        reports = server.admin.get("/admin/keys").json()["keys"]
        return [key if key["id"] == theirs["id"] else key | {"hours": []} for key in reports]

    before = keys()

    for method, path in routes:
        url = re.sub("{.*?}", theirs["id"], path.replace("{name}", "digits"))
        callers = nobody, by_id, revoked, client
        replies = [caller.request(method, url, params=hints) for caller in callers]
        allowed = callers if path in OPEN else [client] if path in FOR_CLIENTS else []
        assert [r.status_code != 401 for r in replies] == [each in allowed for each in callers], path
        assert not any(word in r.text for r in replies for word in (theirs["id"], theirs["name"])), path
        if path in FOR_CLIENTS:
            assert server.admin.request(method, url).status_code == 401
    assert keys() == before


def test_a_receipt_belongs_to_one_key(server):
    owner, other = server.client(), server.client()
    true = owner.ask([0], "shared").json()
    # Another body under the same name is no conflict, which would tell that the name is in use.
    assert server.client().ask([1], "shared").is_success
    other.ask([5]).raise_for_status()
    assert other.ask([0], "shared").json() != true  # past its own threshold, so flipped
    assert owner.ask([0], "shared").json() == true and (owner.spent(), other.spent()) == (1, 2)


@pytest.mark.redis
@pytest.mark.nginx
def test_no_log_and_no_file_of_redis_holds_a_secret(launch, victim, tmp_path):
    with RedisServer(tmp_path / "redis", *compose_settings(), "--requirepass", PASSWORD) as store:
        server = launch(
            *("--model", victim, "--key-file", "first", "--defense", "tests.faults.saboteurs:Raises"),
            GMLAAS_REDIS=store.url.replace("//", f"//:{PASSWORD}@"),
        )
        keys = [ADMIN_KEY, (tmp_path / "first").read_text().strip(), server.new_key()]

        def blunder(url):
            for key in keys:
                client = Caller(url, key)
                yield client.ask([0], retry=key)
                yield client.ask(range(13))
                yield client.post("/admin/keys", json={"rate": "fast"})
                yield client.get("/v1/usage", auth=(key, key))
                yield client.get("/v1/usage", headers={"Authorization": key})
                with socket.create_connection(("127.0.0.1", client.base_url.port)) as raw:
                    raw.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {key}\0\r\n\r\n".encode())
                    assert b" 400 " in raw.recv(4096)

        with nginx(tmp_path / "nginx", [server.url]) as url:
            replies = [*blunder(server.url), *blunder(url)]
            replies.append(Caller(url, "none").get("/v1/usage", params={"key": keys[1]}))
            store.kill()
            replies += blunder(url)
            server.kill()
            replies += blunder(url)

    assert {reply.status_code for reply in replies} == {200, 401, 422, 500, 502, 503}
    # The server drops the connection after a 500. Unless it says so, a proxy sends the next request there.
    assert next(reply for reply in replies if reply.status_code == 500).headers["connection"] == "close"
    assert "RuntimeError: unlucky" in server.log and "Redis failed" in server.log
    assert " 502 " in (tmp_path / "nginx/gmlaas.log").read_text()
    files = [*tmp_path.rglob("*.log"), *(file for file in store.folder.rglob("*") if file.is_file())]
    written = b"".join([*(file.read_bytes() for file in files), *(reply.content for reply in replies)])
    assert b"connect() failed" in written and b"gmlaas:keys" in written
    assert [secret for secret in [*keys, PASSWORD] if secret.encode() in written] == []


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{0}@127.0.0.1:{1}",
        "redis://:{0}/2@127.0.0.1:{1}",
        "redis://:{0}#2@127.0.0.1:{1}",
        "redis://:[{0}]@127.0.0.1:{1}",
        "reddis://:{0}@127.0.0.1:{1}",
    ],
)
def test_a_redis_url_that_fails_is_not_quoted(victim, tmp_path, url):
    failed = Command(
        tmp_path, "serve", "--model", victim, "--port", 0, "--redis", url.format(PASSWORD, free_port())
    )
    assert failed.wait() == 1 and re.fullmatch(r"error: .*[Rr]edis.*\n", failed.log)
    assert PASSWORD.lower() not in failed.log.lower()
