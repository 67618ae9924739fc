"""The features of a `tf.train.Example` or `SequenceExample`, which state no shapes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgpack
import numpy as np

from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs import protobuf
from arrayfs.core.model.records.dataset import Column
from arrayfs.core.model.records.media import guess_type
from arrayfs.core.model.records.values import ValueType, decode_text, type_named
from arrayfs.core.runtime.buffers import Bytes

_KINDS = {1: "bytes", 2: "float32", 3: "int64"}
_VARINT_BYTES = 10


class Feature(NamedTuple):
    kind: str
    items: Sequence[Bytes]
    """For numbers, one item: all of them, little-endian."""

    @property
    def length(self) -> int:
        if self.kind == "bytes":
            return len(self.items)
        return len(self.items[0]) // np.dtype(self.kind).itemsize

    def is_single(self, column: Column | None) -> bool:
        return self.length == 1 and not (column and column.type.endswith("_list"))

    def is_sequence(self, column: Column | None) -> bool:
        return self.kind == "bytes" and (
            not self.is_single(column) or bool(column and column.sequence)
        )

    def value(self, item: int | None, column: Column | None) -> tuple[ValueType, Bytes]:
        data = self.items[item or 0]
        if self.kind == "bytes":
            return guess_type(data), data
        return _NUMBERS[self.kind, self.is_single(column)], data


class FeatureList(NamedTuple):
    """A list of a SequenceExample: a sequence whose items are the features of its steps."""

    steps: Sequence[Feature]

    @property
    def length(self) -> int:
        return len(self.steps)

    def is_sequence(self, column: Column | None) -> bool:
        return True

    def value(self, item: int | None, column: Column | None) -> tuple[ValueType, Bytes]:
        step = self.steps[item or 0]
        if step.kind == "bytes" and not step.is_single(column):  # Sequences do not nest.
            return type_named("msgpack"), msgpack.packb(list(map(bytes, step.items)))
        return step.value(None, column)


def _messages(data: Bytes, allowed: Sequence[int]) -> Iterator[tuple[int, memoryview]]:
    """Strict about other fields, since only that tells an Example from any other message."""
    for number, _, value in protobuf.fields(data):
        if number not in allowed or isinstance(value, int):
            raise Damaged(f"not a tf.train.Example: it has a field {number}")
        yield number, value


def parse_example(data: Bytes) -> dict[str, Feature | FeatureList]:
    features: dict[str, Feature | FeatureList] = {}
    lists = {}
    # Field 2 holds the lists of a SequenceExample, whose context is read as an Example's features.
    for part, content in _messages(data, (1, 2)):
        for _, entry in _messages(content, (1,)):
            fields = dict(_messages(entry, (1, 2)))
            key, stored = decode_text(fields.get(1, b"")), fields.get(2, b"")
            if part == 1:
                features[key] = _parse_feature(stored)
            else:
                lists[key] = [_parse_feature(step) for _, step in _messages(stored, (1,))]
    for key, steps in lists.items():
        while key in features:
            key = f"feature_lists/{key}"
        features[key] = FeatureList(steps)
    return features


def _parse_feature(data: Bytes) -> Feature:
    kind, items = "bytes", list[Bytes]()
    for number, content in _messages(data, tuple(_KINDS)):
        if _KINDS[number] != kind:
            kind, items = _KINDS[number], []
        for field, wire, value in protobuf.fields(content):
            items.append(_parse_item(kind, field, wire, value))
    return Feature(kind, items if kind == "bytes" else [b"".join(items)])


def _parse_item(kind: str, field: int, wire: int, value: int | memoryview) -> Bytes:
    match field, kind, wire, value:
        case 1, "bytes", _, memoryview() as content:
            return content
        case 1, "float32", _, memoryview() as content if len(content) % 4 == 0:
            return content
        case 1, "float32", protobuf.FIXED32, int(bits):
            return bits.to_bytes(4, "little")
        case 1, "int64", _, memoryview() as content:
            return _unpack_varints(content)
        case 1, "int64", protobuf.VARINT, int(bits):
            return bits.to_bytes(8, "little")
    raise Damaged(f"not a tf.train.Example: a list of {kind} holds something else")


def _unpack_varints(data: memoryview) -> bytes:
    if len(data) <= 1 and not any(byte >> 7 for byte in data):
        return bytes(data).ljust(8 * len(data), b"\0")
    groups = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(groups < 0x80) + 1
    sizes = np.diff(ends, prepend=0)
    if groups[-1] >= 0x80 or sizes.max() > _VARINT_BYTES:
        raise Damaged("not a tf.train.Example: a list of int64 holds a broken number")
    numbers = np.zeros(len(ends), "<u8")
    for place in range(sizes.max()):
        reaching = sizes > place
        bits = groups[(ends - sizes)[reaching] + place] & 0x7F
        numbers[reaching] |= bits.astype(np.uint64) << np.uint64(7 * place)
    return numbers.tobytes()


def infer_columns(examples: Sequence[Mapping[str, Feature | FeatureList]]) -> dict[str, Column]:
    """A feature is a single value if it is one in every example that has it."""
    columns = {}
    for key in sorted({key for example in examples for key in example}):
        found = [example[key] for example in examples if key in example]
        seen = [
            feature
            for each in found
            for feature in (each.steps if isinstance(each, FeatureList) else [each])
        ]
        kind = max(seen, key=lambda feature: feature.length).kind if seen else "bytes"
        is_list = any(feature.length != 1 for feature in seen)
        if any(isinstance(each, FeatureList) for each in found):
            columns[key] = Column(f"{kind}_list" if is_list else kind, sequence=True)
        elif kind == "bytes":
            columns[key] = Column(kind, is_list)
        else:
            columns[key] = Column(f"{kind}_list" if is_list else kind, numeric=True)
    return columns


def _numbers(dtype: str, single: bool, data: Bytes) -> Any:
    numbers = np.frombuffer(bytes(data), dtype)
    return numbers[0] if single else numbers


_NUMBERS = {
    (kind, single): ValueType("json", partial(_numbers, kind, single), numeric=True)
    for kind in ("float32", "int64")
    for single in (False, True)
}
