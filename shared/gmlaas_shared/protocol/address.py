"""Which server URLs may be given a key, and the way to each: direct, or through a proxy's tunnel."""

import re
import ssl
import urllib.request
from contextlib import suppress

import httpx

from gmlaas_shared.errors import BadSetting

GMLAAS_KEY = re.compile(r"gml_[\w-]{12,}", re.IGNORECASE)  # or the start of one
LOOPBACK = ("127.0.0.1", "localhost", "::1")


def checked_url(url: str) -> httpx.URL:
    """No message quotes the URL, which may hold a key."""
    try:
        base = httpx.URL(url)
        usable = base.scheme in ("http", "https") and base.host and 0 <= (base.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise BadSetting("the server URL must be like http://HOST:PORT or https://HOST")
    if base.userinfo or "?" in url or "#" in url or GMLAAS_KEY.search(url):
        raise BadSetting(
            "the server URL must not hold a key, a user, a query or a fragment; "
            "give the key in its environment variable or in a file"
        )
    return base


def route_to(base: httpx.URL) -> httpx.HTTPTransport:
    """It is no `httpx.Client`, which keeps cookies and logs each status line, with any key echoed in it."""
    if base.scheme == "https":
        return httpx.HTTPTransport(proxy=proxy_for(base))
    # Loading the certificate authorities is slow, and plain HTTP has no use for them.
    return httpx.HTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


def proxy_for(base: httpx.URL) -> httpx.URL | None:
    """Only HTTPS goes through a proxy, which then sees no header. With plain HTTP it would read the key."""
    named = urllib.request.getproxies().get("https")
    if base.scheme != "https" or not named or base.host in LOOPBACK or urllib.request.proxy_bypass(base.host):
        return None
    with suppress(httpx.InvalidURL):
        proxy = httpx.URL(named if "://" in named else f"http://{named}")
        if proxy.scheme == "http":
            return proxy
    raise BadSetting("cannot use the proxy in HTTPS_PROXY: it must be an http:// URL")
