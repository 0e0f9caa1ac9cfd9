"""Exact coding of a frame's bytes.

The bytes of the values are regrouped by their place in a value, so that the exponents lie
together, and Zstandard codes each group. That follows ZipNN (Hershcovitch et al., 2024).
"""

import zlib

import numpy as np
import zstandard
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_ITEM_BYTES, _CHECK_BYTES = (1, 2, 4, 8), 4
# Tensors repeat little but zeros. A search for short matches would take as long as all the rest.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


def encode(frame: Bytes, item_bytes: int) -> bytearray:
    """The code for a frame that holds whole values of `item_bytes`."""
    compressor, code = zstandard.ZstdCompressor(compression_params=_PARAMETERS), bytearray()
    stream = compressor.compressobj(len(frame))
    for group in np.ascontiguousarray(frame.reshape(-1, item_bytes).T):
        code += stream.compress(group.data)
        code += stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)  # so each gets its own table
    code += stream.flush()
    code += _checksum(memoryview(code), item_bytes)
    return code


def decode(code: memoryview, item_bytes: int, size_bytes: int) -> Bytes:
    """The frame of `size_bytes`. For a damaged code, or one of another size, it raises ValueError.

    Both are seen before any memory is taken.
    """
    body, checksum = code[:-_CHECK_BYTES], code[-_CHECK_BYTES:]
    try:
        if not (
            item_bytes in _ITEM_BYTES
            and checksum == _checksum(body, item_bytes)
            and zstandard.frame_content_size(body) == size_bytes
        ):
            raise ValueError("a frame is damaged")
        groups = np.frombuffer(zstandard.decompress(body), np.uint8).reshape(item_bytes, -1)
    except zstandard.ZstdError as error:
        raise ValueError(f"a frame is damaged ({error})") from None
    frame = np.empty(size_bytes, np.uint8)
    for place, group in enumerate(groups):
        frame[place::item_bytes] = group
    return frame


def _checksum(body: memoryview, item_bytes: int) -> bytes:
    return zlib.crc32(body, item_bytes).to_bytes(_CHECK_BYTES, "little")
