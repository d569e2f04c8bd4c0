"""Reads an instruction stream far enough to see which bytes of each argument it would touch.

A stream is a transaction: a header, then operations that write the array's registers. A transfer between memory and
the array takes three of them. One writes a buffer descriptor, one patches an argument's address into it, and one
pushes it on a channel's queue. All words are 32 bits.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_VERSION = 0x0100  # 0.1, in the low half of the first word
_HEADER_WORDS = 4  # version and device, array size, operations, bytes
_WRITE, _BLOCK_WRITE, _MASK_WRITE, _WAIT, _PATCH = 0x00, 0x01, 0x03, 0x80, 0x81
_SIZE_WORD = {_WRITE: 5, _BLOCK_WRITE: 3, _MASK_WRITE: 6, _WAIT: 1, _PATCH: 1}  # where each has its length in bytes

# An address is a column (from bit 25), a row (from bit 20) and a register. Row 0 has the channels to memory.
_COLUMN_SHIFT = 25
_FIRST_DESCRIPTOR, _DESCRIPTOR_BYTES, _DESCRIPTORS = 0x1D000, 32, 16
_QUEUES_TO_MEMORY, _QUEUES_FROM_MEMORY = (0x1D204, 0x1D20C), (0x1D214, 0x1D21C)
_WORD_BYTES = 4


class UnknownStreamError(Exception):
    """It is not in the form that this module knows, which does not make it wrong."""


class Access(NamedTuple):
    """How a stream uses one of its buffer arguments."""

    is_written: bool
    size: int  # bytes, to the end of the last one that is touched


def accesses(stream: bytes) -> dict[int, Access]:
    """By argument, counted from the first buffer after the stream's own."""
    descriptors: dict[int, tuple[int, ...]] = {}  # by address
    patches: dict[int, tuple[int, int]] = {}  # a descriptor's argument, and its offset in bytes
    found: dict[int, Access] = {}
    for operation in _operations(stream):
        if operation[0] == _BLOCK_WRITE:
            descriptors[operation[2]] = operation[4:]
        elif operation[0] == _PATCH and len(operation) > 10:
            patches[operation[6] - _WORD_BYTES] = operation[8], operation[10]  # the address is a descriptor's word 1
        elif operation[0] == _WRITE:
            column, register = divmod(operation[2], 1 << _COLUMN_SHIFT)
            if register not in _QUEUES_TO_MEMORY + _QUEUES_FROM_MEMORY:
                continue
            number, repeats = operation[4] % _DESCRIPTORS, _field(operation[4], 16, 8) + 1
            address = (column << _COLUMN_SHIFT) + _FIRST_DESCRIPTOR + number * _DESCRIPTOR_BYTES
            if address not in patches or len(descriptors.get(address, ())) * _WORD_BYTES != _DESCRIPTOR_BYTES:
                raise UnknownStreamError("a transfer's descriptor is set up in another way")
            argument, offset = patches[address]
            before = found.get(argument, Access(False, 0))
            found[argument] = Access(
                before.is_written or register in _QUEUES_TO_MEMORY,
                max(before.size, offset + _reach(descriptors[address], repeats)),
            )
    if not found:
        raise UnknownStreamError("it has no transfers")
    return found


def _operations(stream: bytes) -> Iterator[tuple[int, ...]]:
    words = struct.unpack_from(f"<{len(stream) // _WORD_BYTES}I", stream)
    if len(words) < _HEADER_WORDS or _field(words[0], 0, 16) != _VERSION or words[3] != len(stream):
        raise UnknownStreamError("it has another header")
    first = _HEADER_WORDS
    while first < len(words):
        size_word = _SIZE_WORD.get(words[first])
        if size_word is None or first + size_word >= len(words):
            raise UnknownStreamError(f"it has the operation {words[first]:#x}")
        end = first + words[first + size_word] // _WORD_BYTES
        if not first + size_word < end <= len(words):
            raise UnknownStreamError("an operation has an impossible length")
        yield words[first:end]
        first = end


def _field(word: int, lowest_bit: int, bits: int) -> int:
    return (word >> lowest_bit) % (1 << bits)


def _reach(descriptor: tuple[int, ...], repeats: int) -> int:
    """Bytes from a transfer's start to its end. It walks three nested dimensions, and steps on for each repeat."""
    if _field(descriptor[7], 26, 1):
        raise UnknownStreamError("it chains descriptors")
    left, last_word = descriptor[0], 0  # `left` is the transfer's length over the sizes of the dimensions so far
    for word in descriptor[3:5]:
        size = _field(word, 20, 10) or left  # 0 never wraps
        last_word += (size - 1) * (_field(word, 0, 20) + 1)
        left //= max(size, 1)
    last_word += (max(left, 1) - 1) * (_field(descriptor[5], 0, 20) + 1)
    steps = min(repeats, _field(descriptor[6], 20, 6) + 1)
    last_word += (steps - 1) * (_field(descriptor[6], 0, 20) + 1)
    return (last_word + 1) * _WORD_BYTES
