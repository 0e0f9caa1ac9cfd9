"""A job's token, and the CURVE keys that follow from it."""

import hashlib
import os
from typing import NamedTuple

import zmq
from zmq.utils import z85

from loftnn.errors import InputError

SHORTEST_TOKEN = 32


class Keys(NamedTuple):
    """A public and a secret key for the end that listens, and for the end that dials."""

    server: tuple[bytes, bytes]
    client: tuple[bytes, bytes]

    def __repr__(self) -> str:
        return "Keys(...)"

    @classmethod
    def of(cls, token: str) -> "Keys":
        found = hashlib.pbkdf2_hmac("sha512", os.fsencode(token), b"loftnn curve", 20_000)
        secrets = z85.encode(found[:32]), z85.encode(found[32:])
        return cls(*((zmq.curve_public(secret), secret) for secret in secrets))


def job_token() -> str | None:
    """LOFTNN_TOKEN, if it is set. An empty one is refused too, since it is likely a mistake."""
    token = os.environ.get("LOFTNN_TOKEN")
    if token is not None and len(token := token.strip()) < SHORTEST_TOKEN:
        raise InputError(
            f"LOFTNN_TOKEN has {len(token)} characters, and needs {SHORTEST_TOKEN} or more. Make "
            "one with: python -c 'import secrets; print(secrets.token_hex(32))'"
        )
    return token
