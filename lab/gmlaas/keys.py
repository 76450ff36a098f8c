"""A client of a running server's `/admin` routes."""

from pathlib import Path
from typing import Any, Self

from gmlaas_attacker.connection import Connection
from gmlaas_shared.card import Usage
from gmlaas_shared.errors import GmlaasError
from gmlaas_shared.keyfile import find_key, read_key


class Keys:
    """The admin key comes from `admin_key_file`, else GMLAAS_ADMIN_KEY, else the file that `serve` writes."""

    def __init__(self, url: str, *, admin_key_file: Path | None = None) -> None:
        key = find_key("GMLAAS_ADMIN_KEY", admin_key_file)
        if key is None:
            from gmlaas_server.settings import load_settings

            if not (file := load_settings().admin_key_path).exists():
                raise GmlaasError(f"no admin key in {file}: set GMLAAS_ADMIN_KEY or give --admin-key-file")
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
        return str(self._call("POST", "", {"name": name, "budget": budget, "rate": rate})["key"])

    def list(self) -> list[Usage]:
        return [Usage.model_validate(usage) for usage in self._call("GET", "")["keys"]]

    def revoke(self, id_or_name: str) -> Usage:
        return Usage.model_validate(self._call("POST", f"/{self._id(id_or_name)}/revoke"))

    def reset(self, id_or_name: str) -> Usage:
        """Zero the key's counts, which renews its budget."""
        return Usage.model_validate(self._call("POST", f"/{self._id(id_or_name)}/reset"))

    def _id(self, wanted: str) -> str:
        keys = self.list()
        ids = [key.id for key in keys if key.id == wanted] or [key.id for key in keys if key.name == wanted]
        if not ids:
            raise GmlaasError("no key has that id or name; `gmlaas keys list` shows them")
        if len(ids) > 1:
            raise GmlaasError(f"several keys have that name; give one of their ids: {', '.join(ids)}")
        return ids[0]

    def _call(self, method: str, path: str, document: Any = None) -> Any:
        return self._connection.json(method, f"/admin/keys{path}", document)
