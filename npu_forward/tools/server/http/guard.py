"""Decides who may ask, before any of a request's body is read."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers

from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.options import ServeOptions

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d+))?")


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _name_and_port(authority: str) -> tuple[str, str | None]:
    parts = _AUTHORITY.fullmatch(authority)
    return (parts[1] or parts[2], parts[3]) if parts else ("", None)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # of one length, so that a comparison does not show the key's


class Guard:
    def __init__(self, options: ServeOptions, on_loopback: bool, public_paths: Collection[str]) -> None:
        self._key = _digest(options.api_key.encode()) if options.api_key else None
        self._on_loopback, self._public_paths = on_loopback, public_paths
        self._hosts = {_name_and_port(host.lower())[0] for host in [options.host, *options.allow_host]} - {""}
        self.origins = {origin.lower().rstrip("/") for origin in options.allow_origin}

    def check(self, path: str, headers: Headers, key: str) -> None:
        host = headers.get("host", "").lower()
        name, _ = _name_and_port(host)
        # A web page can point its own name at 127.0.0.1, but it cannot change the Host that the browser sends.
        if self._on_loopback and not (is_loopback(name) or name in self._hosts):
            raise RequestError(403, "this Host is not allowed; name it with --allow-host", "host_not_allowed")
        if "origin" in headers and not self._allows(headers["origin"].lower(), host):
            raise RequestError(403, "this Origin is not allowed; name it with --allow-origin", "origin_not_allowed")
        if self._key and path not in self._public_paths:
            is_right = hmac.compare_digest(_digest(key.encode("latin-1")), self._key)
            if not is_right:
                raise RequestError(401, "a missing or wrong API key; send Authorization: Bearer KEY", "invalid_api_key")

    def _allows(self, origin: str, host: str) -> bool:
        authority = origin.partition("://")[2]
        if origin in self.origins or "*" in self.origins or (authority and authority == host):
            return True
        (name, port), (own_name, own_port) = _name_and_port(authority), _name_and_port(host)
        return is_loopback(name) and is_loopback(own_name) and port == own_port
