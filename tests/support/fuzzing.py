"""Seeded damage to messages."""

import json

ODD = [None, True, -1, 2**70, 1e400, "", "x" * 3000, "\0\x1b[2J", [], [[]], {}, {"a": 1}, [0, ""]]


def odd_value(value, random):
    """The JSON value, with one of its parts replaced or dropped."""
    if not (isinstance(value, (dict, list, tuple)) and value and random.random() < 0.85):
        return random.choice(ODD)
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if random.random() < 0.2:
        del copy[key]
    else:
        copy[key] = odd_value(copy[key], random)
    return copy


def odd_bytes(data, random):
    data, place = bytearray(data), random.randrange(len(data))
    kind = random.randrange(4)
    if kind == 0:
        return bytes(data[:place])
    if kind == 1:
        return random.choice([b"[" * 100_000, random.randbytes(place), b"9" * 5000])
    data[place : place + kind - 1] = random.randbytes(random.randrange(3))
    return bytes(data)


def odd_json(value, random):
    if random.random() < 0.3:
        return odd_bytes(json.dumps(value).encode(), random)
    return json.dumps(odd_value(value, random)).encode()
