"""Checksummed frames: the container of all saved state.

A frame is its length, its checksum and its bytes. Each checksum is seeded with the one before,
so frames that are lost, repeated or out of order are noticed as well as flipped bits.
"""

import io
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash

FORMAT_VERSION = 1
_PREFIX = struct.Struct("<QQ")

Pieces = Sequence[Any]  # buffers that, joined, are one frame


class DamagedError(ValueError):
    """Saved state is cut short, altered, or not Martlet's."""


def as_bytes(piece: Any) -> np.ndarray:
    if isinstance(piece, np.ndarray):
        return np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
    return np.frombuffer(piece, np.uint8)


def sealed(payloads: Iterable[Pieces]) -> Iterator[list[np.ndarray]]:
    """Each payload with its prefix in front."""
    checksum = 0
    for payload in payloads:
        pieces = [as_bytes(piece) for piece in payload]
        digest = xxhash.xxh3_64(seed=checksum)
        for piece in pieces:
            digest.update(piece.data)
        checksum = digest.intdigest()
        yield [as_bytes(_PREFIX.pack(sum(map(len, pieces)), checksum)), *pieces]


def opened(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """The payload of each frame, checked. Readers know where their state ends, so running out is an error."""
    previous = 0
    for frame in map(as_bytes, frames):
        payload = frame[_PREFIX.size :]
        checksum = xxhash.xxh3_64_intdigest(payload.data, seed=previous)
        if frame[: _PREFIX.size].tobytes() != _PREFIX.pack(len(payload), checksum):
            raise DamagedError("it is damaged: a checksum does not match")
        previous = checksum
        yield payload
    raise DamagedError("it is cut short")


def write_frames(file: BinaryIO, payloads: Iterable[Pieces]) -> None:
    for frame in sealed(payloads):
        for piece in frame:
            file.write(piece.data)


def read_frames(file: BinaryIO) -> Iterator[np.ndarray]:
    def frames() -> Iterator[np.ndarray]:
        start = file.tell()
        left = file.seek(0, io.SEEK_END) - start
        file.seek(start)
        while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
            size = _PREFIX.size + _PREFIX.unpack(prefix)[0]
            if size > left:  # Checked before any memory is taken on the file's word.
                return
            frame = np.empty(size, np.uint8)
            frame[: _PREFIX.size] = as_bytes(prefix)
            file.readinto(frame[_PREFIX.size :].data)  # type: ignore[attr-defined]
            left -= size
            yield frame

    return opened(frames())


def header(kind: str, **fields: Any) -> Pieces:
    return [json.dumps({"martlet": kind, "version": FORMAT_VERSION, **fields}).encode()]


def read_header(payloads: Iterator[np.ndarray], kind: str) -> dict[str, Any]:
    text = next(payloads).tobytes()
    try:
        fields = json.loads(text)
        found, newer = fields["martlet"], fields["version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise DamagedError("it is damaged: a header cannot be read") from None
    if newer:
        raise ValueError(
            f"it has format version {fields['version']}, newer than {FORMAT_VERSION}: upgrade Martlet"
        )
    if found != kind:
        raise DamagedError(f"it holds a {found}, not a {kind}")
    return fields
