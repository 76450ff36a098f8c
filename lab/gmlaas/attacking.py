"""`gmlaas attack`: connect, show progress, run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gmlaas.progress import Display
from gmlaas_attacker.transports.http import Hints, HttpTransport
from gmlaas_attacker.transports.keyring import spread
from gmlaas_shared.card import Task
from gmlaas_shared.errors import BadSetting, Unauthorized
from gmlaas_shared.outputs import DEFAULT_KIND
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.headers import find_headers
from gmlaas_shared.protocol.interface import locate
from gmlaas_shared.protocol.keyfile import clean_keys, find_keys
from gmlaas_shared.protocol.outputs import Scores

if TYPE_CHECKING:
    from gmlaas_attacker.runs.folder import Run


def given_headers(lines: Sequence[str] | None) -> dict[str, str]:
    """Those in GMLAAS_HEADERS or its file, and then these."""
    return find_headers("GMLAAS_HEADERS", lines or ())


def attack(
    url: str,
    *,
    budget: int,
    out: Path | str,
    method: str = "boundary",
    model: str | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    pool: str | Path | None = None,
    victim: str | Path | None = None,
    resume: bool = False,
    key: str | None = None,
    key_file: Path | None = None,
    headers: Sequence[str] | None = None,
    classes: int | None = None,
    feature_range: tuple[float, float] | None = None,
    features: int | None = None,
    output: str | None = None,
    returns: Scores | None = None,
    inputs: Mapping[str, str] | None = None,
    task: Task | None = None,
    kind: str = DEFAULT_KIND,
    edge_features: int | None = None,
    edge_range: tuple[float, float] | None = None,
    edge_types: int | None = None,
    resplit: bool = False,
    quiet: bool = False,
) -> "Run":
    """Copy the model at `url` into the run folder `out`. Use it only on services you may test.

    The API key is `key`, else the one in `key_file`, else GMLAAS_API_KEY; several, one on each line,
    take turns. `headers` are lines such as `x-api-key: ...`. The arguments from `classes` to `edge_types`
    describe a model whose server publishes no card. `victim` is the model's folder, whose test items are
    then left out of `pool`. With `resplit`, a request that no key can pay for is split, or sent without its
    edges, as in audits and experiments.
    """
    keys = clean_keys(key, "key") if key else find_keys("GMLAAS_API_KEY", key_file)
    hints = Hints(
        classes,
        feature_range,
        features,
        output,
        returns,
        inputs,
        task,
        kind,
        edge_features,
        edge_range,
        edge_types,
    )
    (url, model), extra, display = locate(url, model), given_headers(headers), Display(method, quiet)
    with ExitStack() as stack:
        connections = [
            stack.enter_context(closing(Connection(url, each, display.note, extra))) for each in keys or [""]
        ]
        try:
            clients = [HttpTransport(connection, model, hints) for connection in connections]
        except Unauthorized:
            if keys or extra:
                raise
            raise BadSetting(
                f"{connections[0].url} needs a key: set GMLAAS_API_KEY or give --key-file "
                "(or --header, if it is no bearer token)"
            ) from None
        # Imported only now, so that a wrong key or a dead server is reported before torch loads.
        from gmlaas.trials.pools import pool_against
        from gmlaas_attacker.attacks import build_attack
        from gmlaas_attacker.runs.runner import run_attack
        from gmlaas_attacker.tactics.resplitting import ResplittingKeyring

        transport = ResplittingKeyring(clients) if resplit else spread(clients)
        data = pool_against(transport.card, build_attack(method, settings or {}), pool, victim)
        with closing(display):
            return run_attack(
                transport,
                method=method,
                budget=budget,
                out=Path(out),
                seed=seed,
                settings=settings,
                pool=data,
                resume=resume,
                progress=display.update,
            )
