"""Untrained surrogates."""

from gmlaas_shared.backbones import Network, Spec
from gmlaas_shared.card import Card


def build_network(
    card: Card, arch: str | None = None, hidden: int | None = None, layers: int | None = None
) -> Network:
    """A network that takes and gives what the victim does. A size left out is the architecture's own."""
    arch = arch or ("sage" if card.task == "graph" else "gcn")
    sizes = {"features": card.features, "classes": card.classes, "hidden": hidden, "layers": layers}
    return Network(Spec(task=card.task, arch=arch, **sizes))
