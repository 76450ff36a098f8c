"""Which column of a table holds what."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from gmlaas_shared.datasets.files.options import DatasetOptions, quoted, some
from gmlaas_shared.errors import BadData

MASKS = ("train_mask", "val_mask", "test_mask")
HEADERS = {
    "id": ("id", "nodeid", "node", "vertex", "vertexid"),
    "label": ("label", "labels", "class", "y", "target", "graphlabel"),
    "split": ("split", "set", "subset", "partition"),
    "graph": ("graph", "graphid"),
    "source": ("source", "src", "from", "sourceid", "srcid", "fromid", "startid", "u", "node1", "id1"),
    "target": ("target", "dst", "to", "targetid", "dstid", "toid", "endid", "v", "node2", "id2", "dest"),
    "prediction": ("prediction", "predicted", "pred", "ypred", "predictedlabel", "predictedclass"),
    "train_mask": ("trainmask",),
    "val_mask": ("valmask", "validmask"),
    "test_mask": ("testmask",),
}
KEYS = {header for headers in HEADERS.values() for header in headers}
ROLES = "id", "label", "split", "graph", *MASKS  # of a node table
NEVER_FEATURES = {"index", *(name for role in ROLES for name in HEADERS[role])} - {"y"}
INDEX = re.compile(r"unnamed\d+|index|level0|indexlevel0")  # as pandas and R write theirs
# A feature whose header starts or ends with one of these is more likely to give the answer away.
SUSPECT = re.compile(r"idx?|labels?|class|target|split|mask|fold|train|test|batch")
NO_HEADER = "; it seems to have no header row, so "


@lru_cache(2**16)
def plain(header: str) -> str:
    """A header without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def is_key(header: str, options: DatasetOptions) -> bool:
    """Whether a column of this name may hold ids, labels or a split."""
    given = (options.id, *options.label_columns, options.split, options.graph, options.source, options.target)
    named = any(plain(header) == plain(name) for name in given if name)
    return named or plain(header) in KEYS or _ends_in_id(header)


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?", cell.strip()) is not None


def lacks_header(headers: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, headers)) >= len(headers)


def is_index(header: str) -> bool:
    return INDEX.fullmatch(plain(header)) is not None


class ColumnRoles:
    """A table's headers. Each is given to one role at most, and the rest are left for features."""

    def __init__(self, path: Path, headers: Sequence[str], options: DatasetOptions) -> None:
        self._path, self._headers, self._options = path, headers, options
        ignored = set(matching(headers, options.ignore))
        self._left = [header for header in headers if header not in ignored]

    @property
    def rest(self) -> list[str]:
        """Without pandas' index. After other columns, one called `index` may be anything."""
        leading = set(takewhile(is_index, self._headers))
        indexes = {name for name in self._left if is_index(name) and plain(name) != "index"}
        return [name for name in self._left if name not in leading and name not in indexes]

    def take(self, role: str) -> str | None:
        given = getattr(self._options, role, None)
        found = [header for header in self._left if given and plain(header) == plain(given)]
        if not given:
            chosen = set(self._options.features or ())
            found = [name for name in self._left if plain(name) in HEADERS[role] and name not in chosen]
        if role == "label" and not given and {"x", "y"} <= set(map(plain, self._left)):
            found = self._without_coordinate(found)
        if len(found) > 1:
            hint = self._options.hint(f'{role} = "{found[0]}"')
            raise BadData(f"{self._path}: both {found[0]!r} and {found[1]!r} could be the {role}; {hint}")
        return self._use(found[0]) if found else None

    def labels(self) -> list[str]:
        """One column, or those that dataset.toml lists, or none."""
        given = self._options.label
        if not isinstance(given, list):
            if (found := self.take("label")) is None and given:
                raise self.lacks("label")
            return [found] if found else []
        if absent := [pattern for pattern in given if not matching(self._left, [pattern])]:
            raise BadData(f"{self._path} has no column {absent[0]!r}, which {self._options.file} lists")
        return [self._use(header) for header in matching(self._left, given)]

    def drop(self, headers: Iterable[str]) -> None:
        for header in headers:
            self._use(header)

    def id(self) -> str:
        """Failing the usual names, a first column like `paper_id`, or the index that pandas wrote."""
        if (header := self.take("id")) is not None:
            return header
        named = [header for header in self.rest[:1] if _ends_in_id(header)]
        if self._options.id or not (found := named or list(filter(is_index, self._left))):
            raise self.lacks("id")
        return self._use(found[0])

    def ends(self) -> tuple[str, str]:
        source, target = self.take("source"), self.take("target")
        if source is None or target is None:
            raise self.lacks("source" if source is None else "target")
        return source, target

    def features(self) -> list[str]:
        if (patterns := self._options.features) is not None:
            if unmatched := [pattern for pattern in patterns if not matching(self._left, [pattern])]:
                cause = f"{self._options.file} lists the feature {unmatched[0]!r}"
                raise BadData(f"{self._path}: {cause}, but no such column is free for one")
            return matching([*self.rest, *(name for name in self._left if name in patterns)], patterns)
        for header in self.rest:
            words = _words(header)
            if any(map(SUSPECT.fullmatch, words[:1] + words[-1:])) or plain(header) in NEVER_FEATURES:
                hint = self._options.hint(f'ignore = ["{header}"]')
                raise BadData(
                    f"{self._path}, column {quoted(header)}: this looks like an id, a label or a split, "
                    f"which must not become a feature; {hint}, or list the features there"
                )
        return self.rest

    def lacks(self, role: str) -> BadData:
        wanted = getattr(self._options, role, None) or role
        hint = self._options.hint(f'{role} = "NAME"')
        fix = f"; add it, or {hint}" if hasattr(self._options, role) and wanted == role else ""
        if self._options.header and lacks_header(self._headers):
            fix = NO_HEADER + self._options.hint("header = false")
        return BadData(f"{self._path} has no column {wanted!r}: its header is {some(self._headers)}{fix}")

    def _use(self, header: str) -> str:
        self._left.remove(header)
        return header

    def _without_coordinate(self, labels: list[str]) -> list[str]:
        if len(labels) == 1 and plain(labels[0]) == "y":
            hint = self._options.hint(f'label = "{labels[0]}"')
            raise BadData(
                f"{self._path}, column {labels[0]!r}: beside x, this may be a coordinate or the label; "
                f"{hint}, or list the features there"
            )
        return [header for header in labels if plain(header) != "y"]


def matching(headers: Sequence[str], patterns: Iterable[str]) -> list[str]:
    """In the order of the patterns."""
    found = (
        header
        for pattern in patterns
        for header in ([pattern] if pattern in headers else headers)
        if header == pattern or fnmatchcase(header.casefold(), pattern.casefold())
    )
    return list(dict.fromkeys(found))


def _ends_in_id(header: str) -> bool:
    return plain(header).endswith("id") and _words(header)[-1] == "id"


def _words(header: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).casefold())
