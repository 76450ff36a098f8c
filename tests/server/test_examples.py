"""Each model's examples in `/docs` are answered, and the answers fit its schemas."""

import asyncio

import httpx
import jsonschema_rs
import pytest

from gmlaas_server.http.app import create_app
from gmlaas_server.http.examples import example_queries
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings
from gmlaas_shared.card import Card, Limits
from gmlaas_shared.protocol.codec import from_lists
from gmlaas_shared.query import INPUTS, Query, check


@pytest.mark.parametrize(("node_ids", "output"), [(True, "labels"), (False, "probs")])
def test_they_are_answered_and_keep_to_the_feature_range(victim, link_victim, graph_victim, node_ids, output):
    models = [graph_victim, victim, link_victim]
    service = Service(exact_settings(model=models, defense=["validate"], node_ids=node_ids, output=output))

    async def try_all():
        await service.open()
        await service.store.add("key", "reader")
        options = {"base_url": "http://127.0.0.1", "headers": {"Authorization": "Bearer key"}}
        transport = httpx.ASGITransport(create_app(service, "admin"))
        async with httpx.AsyncClient(transport=transport, **options) as client:
            paths = (await client.get("/openapi.json")).json()["paths"]
            for name in [*service.cards, "{name}"]:
                for path in (f"/v1/models/{name}/predict", f"/v2/models/{name}/infer"):
                    await try_examples(client, path.format(name="graphs"), paths[path]["post"])

    asyncio.run(try_all())
    *_, example = example_queries(
        service.cards["digits"].model_copy(update={"feature_range": (0.25, 0.5)})
    ).values()
    assert {value for row in example["x"] for value in row} == {0.25, 0.5}


async def try_examples(client, path, operation):
    body = operation["requestBody"]["content"]["application/json"]
    answer = operation["responses"]["200"]["content"]["application/json"]["schema"]
    assert body["examples"] and not jsonschema_rs.is_valid(answer, "string")
    for example in body["examples"].values():
        jsonschema_rs.validate(body["schema"], example["value"])
        reply = await client.post(path, json=example["value"])
        jsonschema_rs.validate(answer, reply.raise_for_status().json())


def test_they_have_the_edge_inputs_and_codes_that_a_model_takes():
    limits = Limits(max_rows=9, max_nodes=9, max_edges=9, max_body_bytes=999)
    nodes = {"features": 3, "feature_range": (0, 9), "categories": (1, 5, 0)}
    edges = {"edge_features": 2, "edge_categories": (2, 0), "edge_range": (0.5, 3), "edge_types": 2}
    card = Card(name="m", task="graph", classes=2, output="labels", limits=limits, **nodes, **edges)
    (example,) = example_queries(card).values()
    check(Query(**{name: from_lists(name, data, INPUTS[name]) for name, data in example.items()}), card)
