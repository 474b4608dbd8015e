"""The file that holds one saved prefix. All numbers are little-endian.

header    see HEADER
tokens    32 bits each
hidden    for a head: a row of 32-bit floats for each token
state     as llama.cpp writes a sequence
checksum  CRC-32 of all the above
"""

import hashlib
import mmap
import os
import stat
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edgespec.model import SavedSlot

MAGIC, VERSION = b"EDGESPFX", 1
# Magic, version, identity, tokens, floats in a hidden row, bytes of state, and whether the prefix can be cut.
HEADER = struct.Struct("<8sI32sIIQ?")
CHECKSUM = struct.Struct("<I")


class UnusableFileError(Exception):
    """It is damaged, or another model or version wrote it."""


@dataclass
class Head:
    """The header and the tokens."""

    identity: bytes
    tokens: list[int]
    can_be_cut: bool
    row: int
    state_size: int
    label: str  # a hash of its bytes
    checksum: int  # so far


def label_of(head: bytes) -> str:
    return hashlib.sha256(head).hexdigest()[:16]


def label_for(identity: bytes, saved: SavedSlot) -> str:
    """Of the head that `write` gives it."""
    return label_of(packed_head(identity, saved))


def packed_head(identity: bytes, saved: SavedSlot) -> bytes:
    sizes = len(saved.tokens), 0 if saved.hidden is None else saved.hidden.shape[1], len(saved.state)
    return HEADER.pack(MAGIC, VERSION, identity, *sizes, saved.can_be_cut) + np.array(saved.tokens, "<i4").tobytes()


def write(file: BinaryIO, identity: bytes, saved: SavedSlot) -> None:
    hidden = np.ascontiguousarray(() if saved.hidden is None else saved.hidden, "<f4")
    checksum = 0
    for part in (packed_head(identity, saved), hidden.reshape(-1).data, saved.state):
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.write(CHECKSUM.pack(checksum))


def read_head(path: Path) -> Head:
    with open_own(path) as file:
        return head_from(file)


def read(path: Path, identity: bytes) -> SavedSlot:
    with open_own(path) as file:
        if (head := head_from(file)).identity != identity:
            raise UnusableFileError
        hidden = file.read(4 * len(head.tokens) * head.row)
        state = mmap.mmap(-1, max(1, head.state_size), access=mmap.ACCESS_COPY)
        file.readinto(state)  # type: ignore[attr-defined]
        if file.read() != CHECKSUM.pack(zlib.crc32(state, zlib.crc32(hidden, head.checksum))):
            raise UnusableFileError
    rows = np.frombuffer(hidden, np.float32).reshape(-1, head.row) if head.row else None
    return SavedSlot(head.tokens, state, rows, head.can_be_cut)


def open_own(path: Path) -> BinaryIO:
    """llama.cpp trusts the state that it is given, so another user's file will not do."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode) or found.st_uid != os.getuid():
        raise UnusableFileError
    return path.open("rb")


def head_from(file: BinaryIO) -> Head:
    if len(header := file.read(HEADER.size)) < HEADER.size:
        raise UnusableFileError
    magic, version, identity, count, row, state_size, can_be_cut = HEADER.unpack(header)
    size = HEADER.size + 4 * count * (1 + row) + state_size + CHECKSUM.size
    if (magic, version, size) != (MAGIC, VERSION, os.fstat(file.fileno()).st_size):
        raise UnusableFileError
    head = header + file.read(4 * count)
    tokens = np.frombuffer(head, "<i4", offset=HEADER.size).tolist()
    return Head(identity, tokens, can_be_cut, row, state_size, label_of(head), zlib.crc32(head))
