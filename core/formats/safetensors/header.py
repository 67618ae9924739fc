"""The safetensors header, read and written."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, TooLarge, brief
from arrayfs.core.codecs.metadata import expect
from arrayfs.core.formats.common.flat import Header, Slot, check_slots
from arrayfs.core.model.tensor import Flaw, check_count
from arrayfs.core.runtime.buffers import Bytes

_METADATA = "__metadata__"
_PACKED = {"F4": "float4_e2m1fn", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}
_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in (_DTYPES | _PACKED).items()}


def parse_header(data: Bytes, data_size: int) -> Header:
    try:
        text = str(data, "utf-8")
        # A tensor needs three lists or objects, each over twenty times as large once parsed.
        if text.count("[") + text.count("{") > 4 * limits.TENSORS:
            raise TooLarge(f"the header is over the limit of {limits.TENSORS:,} tensors")
        document = json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise Damaged("the header's JSON is nested too deeply") from None
    except ValueError as error:
        raise Damaged(f"the header is not valid JSON: {error}") from error
    metadata = expect(document, dict, "the header").pop(_METADATA, None)
    metadata = {} if metadata is None else expect(metadata, dict, _METADATA)
    for key, value in metadata.items():
        expect(value, str, f"{brief(key)} in {_METADATA}")
    check_count(len(document))
    slots = [_slot(name, entry) for name, entry in document.items()]
    slots.sort(key=lambda slot: (slot.start, slot.stop))
    check_slots(slots, data_size)
    return metadata, slots


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = next(key for key, _ in pairs if members.pop(key, pairs) is pairs)
        raise Damaged(f"duplicate name {brief(repeated)} in the header")
    return members


def _slot(name: str, entry: object) -> Slot:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]} if all(
            type(number) is int and 0 <= number < 1 << 64 for number in (start, stop, *shape)
        ):
            if code in _DTYPES:
                return Slot(name, _DTYPES[code], shape, start, stop)
            flaw = Flaw.PACKED if code in _PACKED else Flaw.UNSUPPORTED
            return Slot(name, _PACKED.get(code, code), shape, start, stop, flaw)
    raise Damaged(
        f"tensor {brief(name)} needs a dtype, a shape and two data_offsets, as whole numbers "
        f"from 0 up, but has {brief(entry, 120)}"
    )


def holds(dtype: str, packed: bool) -> bool:
    return dtype in (_PACKED if packed else _DTYPES).values()


def write_header(metadata: Mapping[str, str], slots: Sequence[Slot]) -> bytes:
    document: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    for slot in slots:
        if slot.name == _METADATA:
            raise BadRequest(f"safetensors reserves the name {_METADATA}; omit= that tensor")
        document[slot.name] = {
            "dtype": _CODES[slot.dtype],
            "shape": slot.shape,
            "data_offsets": (slot.start, slot.stop),
        }
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
