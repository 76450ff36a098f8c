"""A node model served as the FastAPI and PyG tutorials teach, with a key and a Redis counter.

It gets the tuning that leaves that design alone: uvloop, httptools, no access log, no thread hop, a frozen
heap, and node ids answered from one pass made at start-up.
"""

import gc
import os
import secrets
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from redis.asyncio import Redis

from benchmarks.apps.answering import Models
from benchmarks.apps.packing import TYPES


class Graph(BaseModel):
    x: list[list[float]] = []
    edge_index: list[list[int]] = []
    nodes: list[int] = []


class Prediction(BaseModel):
    labels: list[int]


def create_app() -> FastAPI:
    models, key, redis = Models(), os.environ["API_KEY"], Redis.from_url(os.environ["REDIS_URL"])
    app = FastAPI()

    async def authenticate(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
        if not secrets.compare_digest(given.credentials, key):
            raise HTTPException(401)

    @app.post("/predict", dependencies=[Depends(authenticate)])
    async def predict(graph: Graph) -> Prediction:
        await redis.incrby("textbook:queries", len(graph.nodes or graph.x))
        query: dict[str, Any] = {name: np.array(values, TYPES[name]) for name, values in graph if values}
        return Prediction(labels=models.answer([query])[0].tolist())

    @app.get("/usage", dependencies=[Depends(authenticate)])
    async def usage() -> dict[str, int]:
        return {"queries": int(await redis.get("textbook:queries") or 0)}

    gc.freeze()
    return app
