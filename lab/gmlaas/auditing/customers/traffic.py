"""The owner's own requests, from a file of JSON Lines."""

from pathlib import Path

from gmlaas_server.http.routes import v1, v2
from gmlaas_shared.card import Card
from gmlaas_shared.errors import BadData, Refusal
from gmlaas_shared.protocol.jsontext import parse_object
from gmlaas_shared.query import Query, check

OWN = "your traffic"


def read_traffic(file: Path, card: Card) -> list[Query]:
    """Each line is the body of a request to this model, for `/v1` or, with JSON tensors, for `/v2`."""
    try:
        lines = file.read_text("utf-8-sig").encode().splitlines()
    except (OSError, UnicodeError) as error:
        raise BadData(f"cannot read the traffic in {file}: {error}") from None
    queries = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            decode = v2.decode if "inputs" in parse_object(line) else v1.decode
            query, _ = decode({}, line, card)
            check(query, card)
        except Refusal as error:
            raise BadData(f"line {number} of {file} is no request to {card.name}: {error}") from None
        queries.append(query)
    if not queries:
        raise BadData(f"{file} has no requests: each line must be the JSON body of one")
    return queries
