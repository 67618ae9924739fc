"""The hash that scatters chunks over shards, for a whole array of chunk ids at once."""

from typing import Any, TypeAlias

Ids: TypeAlias = Any
"""An int, or an array of uint64. The same arithmetic serves both."""

_WORD = 0xFFFFFFFF
_KEY_BYTES = 8
_C1, _C2, _C3 = 0x239B961B, 0xAB0E9789, 0x38B34AE5


def murmur_hash(keys: Ids) -> Ids:
    """The low half of MurmurHash3_x86_128, with the seed 0, of each key as 8 little-endian bytes.

    So short a key reaches only two of the four words of the state. The other two stay equal.
    """
    h1 = _scramble(keys & _WORD, _C1, 15, _C2) ^ _KEY_BYTES
    h2 = _scramble(keys >> 32, _C2, 16, _C3) ^ _KEY_BYTES
    h1 = h1 + h2 + 2 * _KEY_BYTES
    h1, h2, h3 = _mix(h1), _mix(h1 + h2), _mix(h1 + _KEY_BYTES)
    h1 = h1 + h2 + 2 * h3
    return (h1 & _WORD) | ((h1 + h2) & _WORD) << 32


def _scramble(word: Ids, before: int, turn: int, after: int) -> Ids:
    word = (word * before) & _WORD
    return (((word << turn | word >> (32 - turn)) & _WORD) * after) & _WORD


def _mix(word: Ids) -> Ids:
    word = word & _WORD
    word = ((word ^ word >> 16) * 0x85EBCA6B) & _WORD
    word = ((word ^ word >> 13) * 0xC2B2AE35) & _WORD
    return word ^ word >> 16
