"""Where answers come from. To add a kind, write its file and a case in `open_backend`."""

from pathlib import Path

from gmlaas_server.backends.base import Backend
from gmlaas_server.backends.local import load_local
from gmlaas_server.settings import Settings

__all__ = ["Backend", "open_backend"]


def open_backend(folder: Path, settings: Settings) -> Backend:
    """Every model's folder holds a network so far, built in or imported."""
    return load_local(folder, settings)
