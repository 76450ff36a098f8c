"""A client of a running server's `/admin` routes."""

from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError

from gmlaas_attacker.transports.connection import Connection
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import BadSetting, one_line
from gmlaas_shared.protocol.keyfile import find_key, read_key
from gmlaas_shared.protocol.keyreport import KeyReport

Reply = TypeVar("Reply", bound=BaseModel)


class _Created(BaseModel):
    key: str = Field(pattern="^[!-~]{1,1000}$")


class _Listed(BaseModel):
    keys: list[KeyReport]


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

    def create(
        self, name: str = "client", *, budget: int | str | None = None, rate: str | None = None
    ) -> str:
        """A new key, which cannot be shown again. Limits left out follow the server's; "off" lifts one."""
        return self._call(_Created, "POST", "", {"name": name, "budget": budget, "rate": rate}).key

    def list(self) -> list[KeyReport]:
        return self._call(_Listed, "GET", "").keys

    def show(self, id_or_name: str) -> KeyReport:
        keys = self.list()
        by_id = [key for key in keys if key.id == id_or_name]
        found = by_id or [key for key in keys if key.name == id_or_name]
        if not found:
            raise BadSetting("no key has that id or name; `gmlaas keys list` shows them")
        if len(found) > 1:
            ids = ", ".join(key.id for key in found)
            raise BadSetting(f"several keys have that name; give one of their ids: {ids}")
        return found[0]

    def revoke(self, id_or_name: str) -> Usage:
        return self._change(id_or_name, "revoke")

    def reset(self, id_or_name: str) -> Usage:
        """Zero the key's counts, which renews its budget."""
        return self._change(id_or_name, "reset")

    def clear(self, id_or_name: str) -> Usage:
        """Forget the key's flags and the evidence against it."""
        return self._change(id_or_name, "clear")

    def _change(self, id_or_name: str, action: str) -> Usage:
        return self._call(Usage, "POST", f"/{quote(self.show(id_or_name).id, safe='')[:100]}/{action}")

    def _call(self, schema: type[Reply], method: str, path: str, document: Any = None) -> Reply:
        try:
            return schema.model_validate(self._connection.json(method, f"/admin/keys{path}", document))
        except ValidationError as error:
            raise self._connection.fault(f"sent a malformed reply: {one_line(error)}") from None
