"""Numbered JSON messages, called notes, on TCP sockets in an asyncio loop."""

import asyncio
import json
import os
import socket
import struct
import weakref
from typing import Any

Note = dict[str, Any]
Address = tuple[str, int]

_HEADER = struct.Struct("<IQ")

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _release_in_child() -> None:
    # A forked loader worker would keep a dead rank's connections open, and hide its death.
    null = os.open(os.devnull, os.O_RDWR)
    for inherited in list(_sockets):
        if inherited.fileno() >= 0:
            os.dup2(null, inherited.fileno())
    os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _prepared(connection: socket.socket) -> socket.socket:
    _sockets.add(connection)
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def listen(host: str, port: int = 0) -> socket.socket:
    """Opens a non-blocking listening socket. Forked children do not keep it open."""
    return _prepared(socket.create_server((host, port), family=_family(host), backlog=1024))


def socket_for(address: Address) -> socket.socket:
    """A non-blocking socket of the right family for `address`, not yet connected."""
    return _prepared(socket.socket(_family(address[0])))


async def accept(listener: socket.socket) -> socket.socket:
    return _prepared((await asyncio.get_running_loop().sock_accept(listener))[0])


def encode(note: Note) -> bytes:
    return json.dumps(note, separators=(",", ":")).encode()


async def write(connection: socket.socket, body: bytes, number: int = 0) -> None:
    """Sends an encoded note, after a header with its length and its number."""
    await asyncio.get_running_loop().sock_sendall(
        connection, _HEADER.pack(len(body), number) + body
    )


async def read(connection: socket.socket, longest_bytes: int) -> tuple[int, Note]:
    """Receives a note, and returns its number and its content.

    Raises ValueError if it is too long, or is no JSON object.
    """
    length, number = _HEADER.unpack(await _exactly(connection, _HEADER.size))
    if length > longest_bytes:
        raise ValueError("the note is too long")
    try:
        note = json.loads(await _exactly(connection, length))
    except RecursionError:
        note = None
    if not isinstance(note, dict):
        raise ValueError("it is no note")
    return number, note


async def _exactly(connection: socket.socket, count: int) -> bytearray:
    data, loop = bytearray(), asyncio.get_running_loop()
    while len(data) < count:
        if not (chunk := await loop.sock_recv(connection, count - len(data))):
            raise ConnectionResetError
        data += chunk
    return data
