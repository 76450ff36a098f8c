"""A client of a running server's `/admin` routes."""

from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlencode

from pydantic import BaseModel, ValidationError

from gmlaas_shared.errors import BadSetting, one_line
from gmlaas_shared.protocol.connection import Connection
from gmlaas_shared.protocol.keyfile import find_key, read_key
from gmlaas_shared.protocol.keyreport import KeyPage, KeyReport, KeyWithSecret

Reply = TypeVar("Reply", bound=BaseModel)
KEY_LENGTH = 47


class Keys:
    """The admin key comes from `admin_key_file`, else GMLAAS_ADMIN_KEY, else the file that `serve` writes."""

    def __init__(self, url: str, *, admin_key_file: Path | None = None) -> None:
        key = find_key("GMLAAS_ADMIN_KEY", admin_key_file)
        if key is None:
            from gmlaas_server.settings import load_settings

            if not (file := load_settings().admin_key_path).exists():
                raise BadSetting(f"no admin key in {file}: set GMLAAS_ADMIN_KEY or give --admin-key-file")
            key = read_key(file)
        self._connection = Connection(url, key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._connection.close()

    def create(self, name: str = "client", **given: Any) -> str:
        """A new key, which cannot be shown again. It takes what `update` does."""
        return self._call(KeyWithSecret, "POST", "", {"name": name, **given}).key

    def update(self, id_or_name: str, **given: Any) -> KeyReport:
        """Change any of `name`, `budget`, `rate`, `burst`, `expires`, `models` and `trusted`.

        A limit of None follows the server's, and "off" lifts it.
        """
        return self._call(KeyReport, "PATCH", self._path(id_or_name), given)

    def rotate(self, id_or_name: str) -> str:
        """A new secret, which replaces the key's old one at once. All else stays."""
        return self._call(KeyWithSecret, "POST", f"{self._path(id_or_name)}/rotate").key

    def list(self, **selection: Any) -> list[KeyReport]:
        """`selection` may hold `search`, `status`, `sort`, `order`, `offset` and `limit`."""
        given = {name: value for name, value in selection.items() if value is not None}
        return self._call(KeyPage, "GET", f"?{urlencode(given)}" if given else "").keys

    def show(self, id_or_name: str) -> KeyReport:
        if id_or_name.startswith("gml_") and len(id_or_name) == KEY_LENGTH:  # a proxy would log the search
            raise BadSetting("that is a key's secret: give its id or name; `gmlaas keys list` shows them")
        keys = self.list(search=id_or_name[:100])
        by_id = [key for key in keys if key.id == id_or_name]
        found = by_id or [key for key in keys if key.name == id_or_name]
        if not found:
            raise BadSetting("no key has that id or name; `gmlaas keys list` shows them")
        if len(found) > 1:
            ids = ", ".join(key.id for key in found)
            raise BadSetting(f"several keys have that name; give one of their ids: {ids}")
        return found[0]

    def revoke(self, id_or_name: str) -> KeyReport:
        return self._change(id_or_name, "revoke")

    def reset(self, id_or_name: str) -> KeyReport:
        """Zero the key's counts, which renews its budget. Its use by month and by hour stays."""
        return self._change(id_or_name, "reset")

    def clear(self, id_or_name: str) -> KeyReport:
        """Forget the key's flags and the evidence against it."""
        return self._change(id_or_name, "clear")

    def erase(self, id_or_name: str) -> KeyReport:
        """Delete the items that tiebreak or dawn kept of the key."""
        return self._change(id_or_name, "erase")

    def _change(self, id_or_name: str, action: str) -> KeyReport:
        return self._call(KeyReport, "POST", f"{self._path(id_or_name)}/{action}")

    def _path(self, id_or_name: str) -> str:
        return f"/{quote(self.show(id_or_name).id, safe='')[:100]}"

    def _call(self, schema: type[Reply], method: str, path: str, document: Any = None) -> Reply:
        try:
            return schema.model_validate(self._connection.json(method, f"/admin/keys{path}", document))
        except ValidationError as error:
            raise self._connection.fault(f"sent a malformed reply: {one_line(error)}") from None
