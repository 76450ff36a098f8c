"""The examples in `/docs` for link and graph models, and with node ids off."""

import asyncio

import httpx
import pytest

from gmlaas_server.http.app import create_app
from gmlaas_server.http.examples import example_queries
from gmlaas_server.service import Service
from gmlaas_server.settings import exact_settings


@pytest.mark.parametrize(
    ("model", "node_ids"),
    [("link_victim", True), ("graph_victim", True), ("victim", False), ("link_victim", False)],
)
def test_they_are_answered_and_keep_to_the_feature_range(request, model, node_ids):
    folder = request.getfixturevalue(model)
    service = Service(exact_settings(model=[folder], defense=["validate"], node_ids=node_ids))
    (card,) = service.cards.values()

    async def statuses():
        await service.open()
        await service.store.add("key", "reader")
        options = {"base_url": "http://127.0.0.1", "headers": {"Authorization": "Bearer key"}}
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(create_app(service, "admin")), **options
        ) as client:
            paths = (await client.get("/openapi.json")).json()["paths"]
            return [
                (await client.post(path.format(name=card.name), json=example["value"])).status_code
                for path in ("/v1/models/{name}/predict", "/v2/models/{name}/infer")
                for example in paths[path]["post"]["requestBody"]["content"]["application/json"][
                    "examples"
                ].values()
            ]

    assert set(asyncio.run(statuses())) == {200}
    *_, example = example_queries(card.model_copy(update={"feature_range": (0.25, 0.5)})).values()
    assert {value for row in example["x"] for value in row} == {0.25, 0.5}
