"""Noticing a misspelt `GMLAAS_*` variable, which would otherwise leave a limit off in silence."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

from gmlaas_shared.errors import BadSetting

PREFIX = "GMLAAS_"
# Read by other commands, or by the compose files.
NOT_SETTINGS = (
    "API_KEY",
    "API_KEY_FILE",
    "CONFIG",
    "DATA",
    "HEADERS",
    "HEADERS_FILE",
    "TORCH_INDEX",
    "URL",
    "USER",
)
UPSTREAM = re.compile(r"UPSTREAM_\w+_HEADERS(_FILE)?")  # a gateway's credentials
# Kubernetes and Docker's links set these for a service named gmlaas, or gmlaas-something.
LINK_NAME = re.compile(r"(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?|ENV_\w+)")
LINK_ADDRESS = re.compile(r"(tcp|udp|sctp)://\S+")


def check_variables(settings: Iterable[str]) -> None:
    known = [*map(str.upper, settings), *NOT_SETTINGS]
    for variable, value in sorted(os.environ.items()):
        if not variable.upper().startswith(PREFIX) or not value:
            continue
        name = variable.upper().removeprefix(PREFIX)
        if name not in known and not UPSTREAM.fullmatch(name) and not is_from_link(name, value):
            near = get_close_matches(name, known, n=1)
            hint = f"did you mean {PREFIX}{near[0]}?" if near else "unset it"
            raise BadSetting(f"unknown variable {variable}; {hint}")


def is_from_link(name: str, value: object) -> bool:
    """`name` comes without the prefix. A link also sets PORT, to an address such as tcp://10.0.0.1:8000."""
    last = name.rpartition("_")[2]
    if last == "PORT" and LINK_ADDRESS.fullmatch(str(value)):
        return True
    if last == "NAME" and str(value).startswith("/"):  # the linked container's, such as /web/gmlaas
        return True
    return bool(LINK_NAME.fullmatch(name))
