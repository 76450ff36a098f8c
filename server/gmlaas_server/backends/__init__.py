"""Where answers come from. To add a kind, write its file and a case in `open_backend`."""

from pathlib import Path

from gmlaas_server.backends.base import Backend
from gmlaas_server.backends.local import load_local
from gmlaas_server.settings import Settings
from gmlaas_shared.models.folder import read_info

__all__ = ["Backend", "open_backend"]


def open_backend(folder: Path, settings: Settings) -> Backend:
    if read_info(folder).upstream is None:
        return load_local(folder, settings)
    from gmlaas_server.backends.remote import load_gateway  # aiohttp is slow to import

    return load_gateway(folder, settings)
