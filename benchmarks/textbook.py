"""The baseline: a GCN served as the FastAPI and PyG tutorials teach, with a key and a Redis counter.

It gets the tuning that leaves that design alone: uvloop, httptools, no access log, no thread hop, a frozen
heap, and node ids answered from one pass made at start-up.
"""

import gc
import os
import secrets
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from redis.asyncio import Redis
from torch import Tensor, nn
from torch_geometric.nn import GCNConv

from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.modelfile import load_model


class PlainGCN(nn.Module):
    def __init__(self, victim: Path) -> None:
        super().__init__()
        trained = load_model(victim)
        spec = trained.spec
        if (spec.task, spec.arch, spec.layers) != ("node", "gcn", 2):
            raise SystemExit(f"{victim} is not a two-layer GCN for the node task")
        self.convs = nn.ModuleList([GCNConv(spec.features, spec.hidden), GCNConv(spec.hidden, spec.classes)])
        self.load_state_dict(trained.encoder.state_dict())

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        logits: Tensor = self.convs[1](self.convs[0](x, edge_index).relu(), edge_index)
        return logits


class Graph(BaseModel):
    x: list[list[float]] = []
    edge_index: list[list[int]] = [[], []]
    nodes: list[int] = []


class Prediction(BaseModel):
    labels: list[int]


def create_app() -> FastAPI:
    torch.set_num_threads(1)
    victim, key = Path(os.environ["VICTIM"]), os.environ["API_KEY"]
    model, data = PlainGCN(victim).requires_grad_(False), stored_dataset(victim)
    hosted = model(data.x, data.edge_index).argmax(1)
    redis = Redis.from_url(os.environ["REDIS_URL"])
    app = FastAPI()

    async def authenticate(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
        if not secrets.compare_digest(given.credentials, key):
            raise HTTPException(401)

    @app.post("/predict", dependencies=[Depends(authenticate)])
    async def predict(graph: Graph) -> Prediction:
        await redis.incrby("textbook:queries", len(graph.nodes or graph.x))
        if graph.nodes:
            return Prediction(labels=hosted[graph.nodes].tolist())
        with torch.inference_mode():
            x = torch.from_numpy(np.array(graph.x, np.float32))  # faster than torch.tensor on lists
            return Prediction(labels=model(x, torch.tensor(graph.edge_index)).argmax(1).tolist())

    @app.get("/usage", dependencies=[Depends(authenticate)])
    async def usage() -> dict[str, int]:
        return {"queries": int(await redis.get("textbook:queries") or 0)}

    gc.freeze()
    return app
