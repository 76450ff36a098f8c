"""`gmlaas import`: a model that was trained elsewhere, as a victim."""

from gmlaas_server.offline.importing.command import import_model

__all__ = ["import_model"]
