"""The file that holds one saved prefix. All numbers are little-endian.

header    see HEADER
tokens    32 bits each
hidden    for a head: a row of 32-bit floats for each token
state     as llama.cpp writes a sequence
checksum  CRC-32 of all the above
"""

import mmap
import os
import struct
import zlib
from dataclasses import dataclass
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
    tokens: list[int]
    can_be_cut: bool
    row: int
    state_size: int
    checksum: int  # so far


def write(file: BinaryIO, identity: bytes, saved: SavedSlot) -> None:
    hidden = np.empty((0, 0), "<f4") if saved.hidden is None else np.ascontiguousarray(saved.hidden, "<f4")
    sizes = len(saved.tokens), hidden.shape[1], len(saved.state)
    header, checksum = HEADER.pack(MAGIC, VERSION, identity, *sizes, saved.can_be_cut), 0
    for part in (header, np.array(saved.tokens, "<i4").data, hidden.reshape(-1).data, saved.state):
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.write(CHECKSUM.pack(checksum))


def read_head(file: BinaryIO, identity: bytes) -> Head:
    if len(header := file.read(HEADER.size)) < HEADER.size:
        raise UnusableFileError
    magic, version, its_identity, count, row, state_size, can_be_cut = HEADER.unpack(header)
    size = HEADER.size + 4 * count * (1 + row) + state_size + CHECKSUM.size
    if (magic, version, its_identity, size) != (MAGIC, VERSION, identity, os.fstat(file.fileno()).st_size):
        raise UnusableFileError
    tokens = file.read(4 * count)
    return Head(np.frombuffer(tokens, "<i4").tolist(), can_be_cut, row, state_size, zlib.crc32(header + tokens))


def read(file: BinaryIO, identity: bytes) -> SavedSlot:
    head = read_head(file, identity)
    hidden = file.read(4 * len(head.tokens) * head.row)
    state = mmap.mmap(-1, max(1, head.state_size), access=mmap.ACCESS_COPY)
    file.readinto(state)  # type: ignore[attr-defined]
    if file.read() != CHECKSUM.pack(zlib.crc32(state, zlib.crc32(hidden, head.checksum))):
        raise UnusableFileError
    rows = np.frombuffer(hidden, np.float32).reshape(-1, head.row) if head.row else None
    return SavedSlot(head.tokens, state, rows, head.can_be_cut)
