"""Fill the tables of docs/performance.md, from what `benchmarks` and `benchmarks.defenses` stored."""

import sys
from functools import partial

from pages import DOCS, HERE, RESULTS, Tables, fill

sys.path.append(str(HERE.parent))

from benchmarks.results import Results
from benchmarks.tables import DEFENSES, SERVERS

PAGE = DOCS / "performance.md"


def stored(name: str) -> Results:
    return Results.model_validate_json((RESULTS / "throughput" / f"{name}.json").read_bytes())


TABLES: Tables = {
    name: partial(table, stored(file))
    for file, tables in {"servers": SERVERS, "defenses": DEFENSES}.items()
    for name, table in tables.items()
}

if __name__ == "__main__":
    fill(PAGE, TABLES)
