"""What a server's card must be like before an attack sees it."""

from gmlaas_shared.card import Card
from gmlaas_shared.errors import Invalid

# Attacks size their tensors by the card, so a false one could exhaust memory.
MAX_FEATURES, MAX_CLASSES, MAX_WEIGHTS = 2**16, 1000, 2**24
MAX_VALUE = 1e15  # its square is still a float32


def check_card(card: Card) -> None:
    limits = card.limits
    for what, size, limit in [
        ("features", card.features, MAX_FEATURES),
        ("edge features", card.edge_features, MAX_FEATURES),
        ("edge types", card.edge_types, MAX_FEATURES),
        ("codes", sum(card.categories) + sum(card.edge_categories), MAX_WEIGHTS),
        ("classes", card.classes, 2 if card.task == "link" else MAX_CLASSES),
        ("features times classes", card.features * card.classes, MAX_WEIGHTS),
        ("characters in its name", len(card.name), 255),
    ]:
        if size > limit:
            raise Invalid(f"{size:,} {what}, where the client's limit is {limit:,}")
    for what, (low, high) in {"feature": card.feature_range, "edge": card.edge_range or (0, 0)}.items():
        if not -MAX_VALUE <= low <= high <= MAX_VALUE:
            raise Invalid(f"its {what} range, {low:g} to {high:g}, must rise and stay within {MAX_VALUE:g}")
    amounts = [card.hosted_nodes, *limits.model_dump(exclude_none=True).values()]
    if not (limits.max_magnitude and all(0 <= amount < 2**63 for amount in amounts)):
        raise Invalid("a limit on its card is negative or absurd")
