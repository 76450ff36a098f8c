"""The backend whose model runs on another Open Inference Protocol server, the upstream."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import aiohttp
import numpy as np

from gmlaas_server.backends.base import Backend
from gmlaas_server.backends.local import card_of
from gmlaas_server.inference.devices import pick_device
from gmlaas_server.inference.predictor import Predictor
from gmlaas_server.settings import Settings
from gmlaas_shared.card import Card
from gmlaas_shared.datasets import stored_dataset
from gmlaas_shared.errors import BadGateway, GatewayTimeout, Refusal, Unsupported
from gmlaas_shared.models.folder import load_remote
from gmlaas_shared.models.remote import RemoteNetwork
from gmlaas_shared.protocol import codec
from gmlaas_shared.protocol.address import checked_url, proxy_for
from gmlaas_shared.protocol.connection import MAX_REPLY_BYTES, stated_cause
from gmlaas_shared.protocol.headers import USUAL, Redactor
from gmlaas_shared.protocol.interface import reply_room
from gmlaas_shared.protocol.outputs import numeric_outputs
from gmlaas_shared.protocol.upstream import parts_of
from gmlaas_shared.query import Floats, Query

CONNECTIONS, CONNECTIONS_OF_A_KEY = 256, 64  # so that one key's slow requests leave room for the others'
IDLE_SECONDS = 4  # uvicorn, under KServe and MLServer, closes a connection after 5
CHECK_SECONDS = 1.0  # for which node ids are answered after the upstream last proved to be unchanged


class RemoteBackend(Backend):
    """Each query goes upstream alone, since that model may let one graph affect another.

    Node ids are answered from the logits that were stored at import. Why a request failed is only logged:
    the upstream's words could tell a client about the model, or echo a credential.
    """

    def __init__(self, card: Card, predictor: Predictor, network: RemoteNetwork, seconds: float) -> None:
        super().__init__(card)
        self.predictor, self._network, self._seconds = predictor, network, seconds
        self._upstream = upstream = network.upstream
        self._headers, base = USUAL | upstream.headers(), checked_url(upstream.url)
        self._url, self._proxy = upstream.url + upstream.interface.path, proxy_for(base)
        self._redactor = Redactor(self._headers)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._check: asyncio.Task[None] | None = None
        self._checked_at = -math.inf

    def open(self, secret: bytes) -> None:
        self.predictor.open(secret)

    async def close(self) -> None:
        if self._check:
            self._check.cancel()
        if session := vars(self).pop("_session", None):
            await session.close()

    async def logits(self, query: Query, key_id: str, *, alone: bool) -> Floats:
        if query.nodes is None:
            return await self._ask(query, key_id)
        if self._check is None or (
            self._check.done() and time.monotonic() > self._checked_at + CHECK_SECONDS
        ):
            self._check = asyncio.create_task(self._require_unchanged())
        await asyncio.shield(self._check)
        return self.predictor.logits(query)

    async def _require_unchanged(self) -> None:
        """Stored logits must not outlive the model that gave them."""
        witness = self._network.witness
        try:
            if witness is not None and not self._network.is_unchanged(await self._ask(witness, "")):
                raise self._failure("no longer gives the answers that it gave at import; import it again")
        finally:
            self._checked_at = time.monotonic()

    async def _ask(self, query: Query, key_id: str) -> Floats:
        upstream, found = self._upstream, []
        share = self._shares.setdefault(key_id, asyncio.Semaphore(CONNECTIONS_OF_A_KEY))
        try:
            async with asyncio.timeout(self._seconds), share:
                for part, wanted in parts_of(query, upstream.interface, upstream.max_nodes, hops=0):
                    found.append((await self._infer(part.completed(self.card), key_id))[wanted])
        except TimeoutError:
            self._log(f"did not answer within {self._seconds:g} s")
            raise GatewayTimeout(
                "the model's server did not answer in time; the request cost no budget"
            ) from None
        except aiohttp.ClientError as error:
            # Any other of its messages may quote the reply, where escapes could disguise a credential.
            cause = error if isinstance(error, aiohttp.ClientOSError) else type(error).__name__
            raise self._failure(f"cannot be reached, or broke off: {cause}") from None
        return np.concatenate(found)

    async def _infer(self, query: Query, key_id: str) -> Floats:
        interface, reading = self._upstream.interface, self._upstream.reading
        body, headers = await self.run(query, key_id, lambda: interface.request(query, reading.output))
        async with await self._post(body, headers) as response:
            reply, limit = bytearray(), MAX_REPLY_BYTES + reply_room(query.rows, self.card.classes)
            while piece := await response.content.readany():
                reply += piece
                if len(reply) > limit:
                    raise self._failure(f"sent a reply of over {limit:,} bytes")
        if response.status != 200:
            raise self._failure(f"answered {response.status}: {stated_cause(bytes(reply))[0]}")

        def read() -> Floats:
            outputs = numeric_outputs(bytes(reply), response.headers.get(codec.HEADER_LENGTH), query.rows)
            return reading.logits(outputs, query.rows, self.card)

        try:
            return await self.run(query, key_id, read)
        except Refusal as error:
            raise self._failure(f"sent a malformed answer: {error}") from None

    async def _post(self, body: bytes, headers: dict[str, str]) -> aiohttp.ClientResponse:
        def attempt() -> Awaitable[aiohttp.ClientResponse]:
            return self._session.post(self._url, data=body, headers=headers, allow_redirects=False)

        # The upstream may have closed a kept connection just then. Inference is safe to repeat.
        with suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            return await attempt()
        return await attempt()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, since it belongs to the running loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=CONNECTIONS, keepalive_timeout=IDLE_SECONDS),
            headers=self._headers,
            proxy=None if self._proxy is None else str(self._proxy),
            timeout=aiohttp.ClientTimeout(),  # none of its own
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    def _failure(self, cause: str) -> BadGateway:
        self._log(cause)
        return BadGateway("the model's server failed; the request cost no budget")

    def _log(self, cause: str) -> None:
        line = self._redactor.message(f"the upstream of {self.card.name}, {self._upstream.url}, {cause}")
        logging.getLogger(__name__).warning("warning: %s", line)


def load_gateway(folder: Path, settings: Settings) -> Backend:
    """It asks the upstream nothing, so a gateway may start first."""
    network, device = load_remote(folder), pick_device(settings.device)
    upstream = network.upstream
    if settings.output == "probs" and not upstream.gives_scores:
        raise Unsupported(f"--output probs needs scores, but the server behind {folder} gives only labels")
    predictor = Predictor(network.to(device), stored_dataset(folder).to(device))
    card = card_of(folder, predictor, settings)
    max_nodes = min(card.limits.max_nodes, upstream.max_nodes or card.limits.max_nodes)
    narrowed = {
        "output": "probs" if upstream.gives_scores else "labels",
        # Each request for pairs by id would send the whole graph upstream.
        "hosted_nodes": card.hosted_nodes if network.reads_out else 0,
        "limits": card.limits.model_copy(update={"max_nodes": max_nodes}),
    }
    return RemoteBackend(card.model_copy(update=narrowed), predictor, network, settings.upstream_seconds)
