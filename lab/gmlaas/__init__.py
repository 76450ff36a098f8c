"""Measure how easily a graph neural network behind an API is copied, and what stops it.

Each command is a function here. They load on first use, so importing this package is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gmlaas.attacking import attack as attack
    from gmlaas.auditing.run import audit as audit
    from gmlaas.demonstration import demo as demo
    from gmlaas.experiments import experiment as experiment
    from gmlaas.keys import Keys as Keys
    from gmlaas.trials.evaluation import evaluate as evaluate
    from gmlaas.verification import verify as verify
    from gmlaas_server.offline.defending import defend as defend
    from gmlaas_server.offline.importing import import_model as import_model
    from gmlaas_server.offline.importing.remote import import_deployment as import_deployment
    from gmlaas_server.offline.training import train as train
    from gmlaas_server.startup.launch import serve as serve
    from gmlaas_shared.errors import GmlaasError as GmlaasError
    from gmlaas_shared.models.folder import load_model as load_model

_MODULES = {
    "GmlaasError": "gmlaas_shared.errors",
    "Keys": "gmlaas.keys",
    "attack": "gmlaas.attacking",
    "audit": "gmlaas.auditing.run",
    "defend": "gmlaas_server.offline.defending",
    "demo": "gmlaas.demonstration",
    "evaluate": "gmlaas.trials.evaluation",
    "experiment": "gmlaas.experiments",
    "import_deployment": "gmlaas_server.offline.importing.remote",
    "import_model": "gmlaas_server.offline.importing",
    "load_model": "gmlaas_shared.models.folder",
    "serve": "gmlaas_server.startup.launch",
    "train": "gmlaas_server.offline.training",
    "verify": "gmlaas.verification",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gmlaas' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
