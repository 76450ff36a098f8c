"""The headers that a user gives for a server, and keeping their values out of all that is shown or stored."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from gmlaas_shared.errors import BadSetting
from gmlaas_shared.protocol.address import GMLAAS_KEY
from gmlaas_shared.protocol.keyfile import find_text

USUAL = {"user-agent": "gmlaas", "accept-encoding": "identity"}
PUBLIC = {"host", *USUAL}  # any other header may be a credential
OF_THE_BODY = {"content-length", "content-type", "content-encoding", "transfer-encoding"}
LINE = re.compile(r"([!#$%&'*+.^`|~\w-]+):[ \t]*([!-~][ -~]*)", re.ASCII)
SHORTEST_SECRET = 8  # a shorter one is a placeholder, which may occur in any text
MAX_MESSAGE = 500
HIDDEN = "[key]"
# C0 and C1 controls drive terminals, and the rest break or reorder lines.
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def find_headers(variable: str, given: Iterable[str] = ()) -> dict[str, str]:
    """The lines in `variable` or in the file that `variable`_FILE names, and then those given."""
    text, source = find_text(variable, None) or ("", variable)
    return parse_headers(text.splitlines(), source) | parse_headers(given, "--header")


def parse_headers(lines: Iterable[str], source: str) -> dict[str, str]:
    """Checked here because an HTTP library's own complaint would quote the value."""
    headers = {}
    for line in filter(None, map(str.strip, lines)):
        if not (match := LINE.fullmatch(line)):
            raise BadSetting(f"{source} must give each header as one line of ASCII, `Name: value`")
        if (name := match[1].lower()) in OF_THE_BODY:
            raise BadSetting(f"{source} cannot set {name}, which depends on each request's body")
        headers[name] = match[2]
    return headers


class Redactor:
    """Cleans what a server says of control characters, and of the credentials that it was sent."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        values = [value for name, value in headers.items() if name not in PUBLIC]
        # A part may be echoed alone, such as the token of `Bearer TOKEN`.
        parts = {*values, *(part for value in values for part in re.split("[ ;,=]", value))}
        secrets = [part for part in parts if len(part) >= SHORTEST_SECRET]
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._pieces = {piece for secret in secrets for piece in _pieces(secret)}

    def message(self, text: str) -> str:
        """Parts of a credential are hidden too, since an error may quote a few characters of a reply."""
        text = GMLAAS_KEY.sub(HIDDEN, self.clean(text))[:MAX_MESSAGE]
        starts = [at for at, piece in enumerate(_pieces(text)) if piece in self._pieces]
        hidden = {start + offset for start in starts for offset in range(SHORTEST_SECRET)}
        runs = groupby(range(len(text)), hidden.__contains__)
        return "".join(HIDDEN if is_hidden else "".join(text[at] for at in run) for is_hidden, run in runs)

    def clean(self, value: Any) -> Any:
        """Text, or each text in a JSON document."""
        if isinstance(value, str):
            value = CONTROLS.sub("", value)
            for secret in self._secrets:
                value = value.replace(secret, HIDDEN)
        elif isinstance(value, dict):
            value = {name: self.clean(item) for name, item in value.items()}
        elif isinstance(value, list):
            value = [self.clean(item) for item in value]
        return value


def _pieces(text: str) -> list[str]:
    return [text[at : at + SHORTEST_SECRET] for at in range(len(text) - SHORTEST_SECRET + 1)]
