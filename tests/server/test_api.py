"""A default server, as its clients see it."""

import gzip
import json
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch
import tritonclient.http as triton
from torch_geometric.nn.models import GCN
from torch_geometric.utils import subgraph

import gmlaas
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.protocol import codec

PREDICT, INFER = "/v1/models/digits/predict", "/v2/models/digits/infer"
ROW = [0.5] * 64


@pytest.fixture
def client(server):
    with server.client() as session:
        yield session


@pytest.fixture(scope="module")
def data(victim):
    return stored_dataset(victim)


@pytest.fixture(scope="module")
def plain_labels(victim):
    """PyG's own GCN with the victim's weights."""
    model, weights = GCN(64, 64, 2, 10).eval(), safetensors.torch.load_file(victim / "weights.safetensors")
    model.load_state_dict({name.removeprefix("encoder."): weight for name, weight in weights.items()})
    return lambda x, edge_index: model(x, edge_index).argmax(1).tolist()


def part(data, first, count):
    nodes = torch.arange(first, first + count)
    return data.x[nodes], subgraph(nodes, data.edge_index, relabel_nodes=True, num_nodes=len(data.x))[0]


def spent(client):
    return client.get("/v1/usage").json()["queries"]


def test_defaults_are_safe(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    for file in (server.key_file, server.admin_key_file):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert file.read_text().strip() not in server.banner
    card = client.get("/v1/models/digits").json()
    assert (card["output"], card["limits"]["rate"], card["features"], card["classes"]) == (
        "labels",
        1000,
        64,
        10,
    )
    assert "gcn" not in json.dumps(card)
    assert [card["name"] for card in client.get("/v1/models").json()["models"]] == ["digits", "links"]


def test_the_printed_curl_line_works(server, data, plain_labels):
    line = server.banner.splitlines()[-1]
    output = subprocess.run(line, shell=True, cwd=server.folder, capture_output=True, check=True).stdout
    assert json.loads(output) == {"labels": plain_labels(data.x, data.edge_index)[:2]}


@pytest.mark.parametrize("count", [1, 300, 1500])
def test_json_labels_equal_plain_pyg(client, data, plain_labels, count):
    x, edges = part(data, 0, count)
    reply = client.post(PREDICT, json={"x": x.tolist(), "edge_index": edges.tolist()})
    assert reply.json() == {"labels": plain_labels(x, edges)}
    assert spent(client) == count


@pytest.mark.parametrize("binary", [True, False])
def test_stock_tritonclient(server, data, plain_labels, binary):
    headers = {"Authorization": f"Bearer {server.new_key()}"}
    x, edges = part(data, 100, 200)

    def infer(**tensors):
        inputs = []
        for name, tensor in tensors.items():
            inputs.append(triton.InferInput(name, list(tensor.shape), "FP32" if name == "x" else "INT64"))
            inputs[-1].set_data_from_numpy(tensor.numpy(), binary_data=binary)
        outputs = None if binary else [triton.InferRequestedOutput("labels", binary_data=False)]
        result = stock.infer("digits", inputs, outputs=outputs, headers=headers, request_id="7")
        assert result.get_response()["id"] == "7"
        assert ("data" not in result.get_output("labels")) == binary
        return result.as_numpy("labels").tolist()

    with triton.InferenceServerClient(server.url.removeprefix("http://")) as stock:
        assert stock.is_server_live() and stock.is_server_ready() and stock.is_model_ready("digits")
        assert "binary_tensor_data" in stock.get_server_metadata()["extensions"]
        assert stock.get_model_metadata("digits", headers=headers)["inputs"][0]["shape"] == [-1, 64]
        assert infer(x=x, edge_index=edges) == plain_labels(x, edges)
        assert infer(nodes=torch.arange(len(data.x))) == plain_labels(data.x, data.edge_index)
        with pytest.raises(triton.InferenceServerException, match="63 features"):
            infer(x=x[:, 1:].contiguous())


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_stock_tritonclient_with_other_types_a_version_and_compression(
    server, data, plain_labels, compression
):
    x, edges = part(data, 0, 600)  # which inflates in several pieces
    inputs = [
        triton.InferInput("x", list(x.shape), "FP64").set_data_from_numpy(x.double().numpy()),
        triton.InferInput("edge_index", list(edges.shape), "INT32").set_data_from_numpy(edges.int().numpy()),
    ]
    options = {"model_version": "1", "headers": {"Authorization": f"Bearer {server.new_key()}"}}
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as stock:
        assert stock.is_model_ready("digits", "1") and not stock.is_model_ready("digits", "2")
        assert stock.get_model_metadata("digits", **options)["versions"] == ["1"]
        result = stock.infer("digits", inputs, request_compression_algorithm=compression, **options)
    assert result.as_numpy("labels").tolist() == plain_labels(x, edges)


def test_a_body_is_limited_after_inflating(client):
    body = gzip.compress(b" " * (64 * 2**20 + 1), 1)
    reply = client.post(PREDICT, content=body, headers={"content-encoding": "gzip"})
    assert reply.status_code == 413 and "once inflated" in reply.json()["detail"]


def test_pairs_on_the_hosted_graph_and_on_a_subgraph(client, link_victim):
    data, model = stored_dataset(link_victim), gmlaas.load_model(link_victim)
    pairs = data.pairs[:, data.test]
    expected = model(data.x, data.edge_index, pairs=pairs).argmax(1).tolist()
    graph = {"x": data.x.tolist(), "edge_index": data.edge_index.tolist()}
    for body in ({}, graph):
        assert (
            client.post("/v1/models/links/predict", json=body | {"pairs": pairs.tolist()}).json()["labels"]
            == expected
        )
    assert spent(client) == 2 * len(expected) and set(expected) == {0, 1}


def binary(cut=0, header=None, **tensors):
    body, headers = codec.encode({}, "inputs", tensors, tensors)
    return INFER, body[: len(body) - cut], headers | ({codec.HEADER_LENGTH: header} if header else {})


def text(document, path=PREDICT):
    return path, document if isinstance(document, str) else json.dumps(document), {}


def tensor(**changes):
    return {"inputs": [{"name": "nodes", "datatype": "INT64", "shape": [1], "data": [0], **changes}]}


ONES = np.ones((2, 64), "f4")
ZIPPED, GZIP = gzip.compress(b'{"nodes": [0]}'), {"content-encoding": "gzip"}
BAD = [
    (text({"x": [ROW[1:]]}), 422, "63 features"),
    (text({"x": [[float("nan"), *ROW[1:]]]}), 422, "NaN"),
    (text({"x": [[float("inf"), *ROW[1:]]]}), 422, "Infinity"),
    (text({"x": [[1e39, *ROW[1:]]]}), 422, "must be finite"),
    (text({"x": [[*ROW[1:], 1e7]]}), 422, "x[0][63]"),
    (text({"x": [ROW, ROW[1:]]}), 422, "ragged: row 1"),
    (text({"x": [["0.5"] * 64]}), 422, "only numbers"),
    (text({"x": ROW}), 422, "shape [nodes, 64]"),
    (text({"x": [ROW], "edge_index": [[0], [1]]}), 422, "node id 1, out of range"),
    (text({"x": [ROW], "edge_index": [[0, 0]] * 3}), 422, "2 rows"),
    (text({"x": [ROW], "nodes": [0]}), 422, "excludes x"),
    (text({"nodes": [1797]}), 422, "node id 1797"),
    (text({"nodes": [-1]}), 422, "node id -1"),
    (text({"nodes": [0.5]}), 422, "integers"),
    (text({"nodes": []}), 422, "at least one row"),
    (text({"node": [0]}), 422, "unknown field 'node'"),
    (text({}), 422, "either nodes"),
    (text([0]), 422, "JSON object"),
    (text('{"nodes": [0, '), 422, "truncated"),
    (text("[" * 5000), 422, "not valid JSON"),
    (text({"nodes": [0] * 15_001}), 413, "burst of 15000"),
    (text({"nodes": [0] * 20_001}), 413, "limit is 20000"),
    (text({"nodes": [0]}, "/v1/models/absent/predict"), 404, "no model named 'absent'"),
    (text({"nodes": [0]}, "/v1/absent"), 404, "/v1/absent"),
    (text(tensor(shape=[2]), INFER), 422, "shape [2]"),
    (text(tensor(datatype="FP32"), INFER), 422, "must be INT64"),
    (text(tensor(name="ids"), INFER), 422, "unknown input"),
    (text(tensor(parameters={"binary_data_size": 4}), INFER), 422, "takes 8 bytes"),
    (text(tensor() | {"outputs": [{"name": "probs"}]}, INFER), 422, "no output 'probs'"),
    (binary(x=ONES * np.nan), 422, "x[0][0] is nan"),
    (binary(x=ONES * -np.inf), 422, "x[0][0] is -inf"),
    (binary(x=ONES, cut=4), 422, "truncated"),
    (binary(x=ONES, header="ten"), 422, "whole number"),
    (binary(x=np.full((1, 64), 1e39)), 422, "x[0][0] is inf"),
    (binary(nodes=np.array([2**64 - 1], "u8")), 422, "out of range"),
    ((PREDICT, ZIPPED[:-5], GZIP), 422, "compressed body is truncated"),
    ((PREDICT, ZIPPED + b"x", GZIP), 422, "goes on after"),
    ((PREDICT, b'{"nodes": [0]}', GZIP), 422, "not compressed"),
    ((PREDICT, ZIPPED, {"content-encoding": "br"}), 422, "gzip or deflate"),
]


@pytest.mark.parametrize(("sent", "status", "cause"), BAD, ids=[cause for _, _, cause in BAD])
def test_bad_input_names_its_cause_and_costs_nothing(client, sent, status, cause):
    path, body, headers = sent
    reply = client.post(path, content=body, headers=headers)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json")
    assert cause in reply.json()["error"] and reply.json()["status"] == status
    assert spent(client) == 0


def test_bad_requests_do_not_disturb_good_ones(server, data, plain_labels):
    graphs = [part(data, 30 * i, 30 + i) for i in range(len(BAD))]
    good = [binary(x=x.numpy(), edge_index=edges.numpy()) for x, edges in graphs]
    mixed = [sent for pair in zip(good, (sent for sent, _, _ in BAD), strict=True) for sent in pair]
    with server.client(rate="off") as client, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda sent: client.post(sent[0], content=sent[1], headers=sent[2]), mixed))
    assert [reply.json()["outputs"][0]["data"] for reply in replies[::2]] == [
        plain_labels(*g) for g in graphs
    ]


def test_oversized_bodies_are_refused_declared_or_chunked(server, client):
    address = httpx.URL(server.url)
    with socket.create_connection((address.host, address.port)) as raw:
        head = f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nAuthorization: {client.headers['authorization']}\r\n"
        raw.sendall(f"{head}Content-Length: {2**40}\r\n\r\n".encode())
        assert raw.recv(4096).startswith(b"HTTP/1.1 413")
    reply = client.post(PREDICT, content=(b" " * 2**20 for _ in range(65)))
    assert reply.status_code == 413 and "67108864 bytes" in reply.json()["detail"]


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer gml_wrong"}, {"Authorization": "Basic abc"}]
)
def test_a_key_is_required(server, headers):
    for method, path in [
        ("POST", PREDICT),
        ("POST", INFER),
        ("GET", "/v1/models"),
        ("GET", "/v2/models/digits"),
    ]:
        reply = httpx.request(method, server.url + path, headers=headers, content=b"{")
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")


def test_only_the_admin_key_opens_admin_routes_and_metrics(server, client):
    client.post(PREDICT, json={"nodes": [0]})
    for method, path in [("GET", "/metrics"), ("GET", "/admin/keys"), ("POST", "/admin/keys")]:
        assert client.request(method, path).status_code == 401
    with server.client(server.admin_key_file.read_text().strip()) as admin:
        assert 'gmlaas_queries_total{model="digits"}' in admin.get("/metrics").text
        assert "gml_" not in admin.get("/admin/keys").text
        assert admin.post(PREDICT, json={"nodes": [0]}).status_code == 401
        assert "rate" in admin.post("/admin/keys", json={"rate": "fast"}).json()["detail"]


def test_refusals_for_rate_and_budget_differ(server):
    with server.client(rate="10/h", budget=12) as client:
        first = client.post(PREDICT, json={"nodes": [0] * 8})
        throttled, over = (client.post(PREDICT, json={"nodes": [0] * n}) for n in (4, 5))
        assert client.get("/v1/models/digits").json()["limits"]["max_rows"] == 10
    assert first.headers["ratelimit-policy"] == '"rate";q=10;w=3600, "budget";q=12'
    assert first.headers["ratelimit"] == '"rate";r=2;t=2880, "budget";r=4'
    assert (throttled.status_code, throttled.json()["type"]) == (429, "urn:gmlaas:throttled")
    assert throttled.headers["retry-after"] == "720"
    assert (over.status_code, over.json()["type"]) == (429, "urn:gmlaas:budget-spent")
    assert "retry-after" not in over.headers and '"budget";r=4' in over.headers["ratelimit"]


def test_every_example_in_the_docs_works(client):
    assert client.get("/docs").status_code == 200
    paths = client.get("/openapi.json").json()["paths"]
    for path in ("/v1/models/{name}/predict", "/v2/models/{name}/infer"):
        entry = paths[path]["post"]
        for example in entry["requestBody"]["content"]["application/json"]["examples"].values():
            assert client.post(
                path.format(name=entry["parameters"][0]["example"]), json=example["value"]
            ).is_success
    assert spent(client) == 10  # on each door: two ids, two nodes, and one target


@pytest.mark.parametrize(
    ("rate", "first", "second"), [("60/min", 60, 30), ("100/h", 70, 40), ("7/day", 7, 7)]
)
def test_the_rate_limits_window_ends_with_retry_after(server, rate, first, second):
    client, path = server.client(rate=rate), "/v1/models/digits/predict"
    client.post(path, json={"nodes": [0] * first}).raise_for_status()
    refused = client.post(path, json={"nodes": [0] * second})
    assert refused.status_code == 429
    assert refused.headers["ratelimit"].endswith(f";t={refused.headers['retry-after']}")
