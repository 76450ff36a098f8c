"""A cell is one combination in a study's grid: all that decides a trial. A record is how that went."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import orjson
from pydantic import BaseModel, ValidationError

from gmlaas.experiments.study import Victim
from gmlaas.trials.evaluation import Evaluation, Split
from gmlaas.trials.honest import HonestCost
from gmlaas.trials.hosting import TransportName
from gmlaas_shared.errors import BadFolder, one_line

RECORDS = "records.jsonl"


class Names(BaseModel, frozen=True):
    """How tables show a cell."""

    dataset: str
    victim: str
    policy: str
    attack: str
    variant: str  # the swept settings


class Cell(BaseModel, frozen=True):
    names: Names
    swept: dict[str, Any]

    dataset: str
    victim: Victim
    policy: dict[str, Any]
    method: str
    settings: dict[str, Any]  # all of them, defaults too
    budget: int
    seed: int
    transport: TransportName
    split: Split
    curves: bool
    pool: str | None = None  # the attacker's, where it is not the victim's own data
    defender_pool: str | None = None
    utility: Literal[True] | None = None
    keys: int | None = None  # that the attack is spread over, if more than one
    revision: str | None = None  # of the dataset, the pools and the plug-ins, where they are a user's files

    @property
    def id(self) -> str:
        """Cells that would give the same result share an id, whatever their study calls them."""
        return fingerprint(self.model_dump(mode="json", exclude={"names", "swept"}, exclude_none=True))

    def __str__(self) -> str:
        return ", ".join([*filter(None, self.names.model_dump().values()), f"seed {self.seed}"])


class Record(BaseModel, frozen=True):
    format: int = 1
    cell: Cell
    versions: dict[str, str] = {}
    result: Evaluation | None = None
    utility: HonestCost | None = None
    refused: str | None = None  # how a defense ended the attack; without a checkpoint there is no result
    error: str | None = None


def fingerprint(document: Any) -> str:
    return hashlib.sha256(orjson.dumps(document, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def read_record(path: Path) -> Record:
    return _parse(path.read_bytes(), path)


def read_records(results: Path) -> list[Record]:
    """The records in a study's output folder."""
    if not (path := results / RECORDS).is_file():
        raise BadFolder(f"{results} has no {RECORDS}: run its experiment first")
    return [_parse(line, path) for line in path.read_bytes().splitlines()]


def _parse(text: bytes, path: Path) -> Record:
    try:
        return Record.model_validate_json(text)
    except ValidationError as error:
        raise BadFolder(f"{path} holds a corrupt record: {one_line(error)}") from None
