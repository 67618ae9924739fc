"""The header of a `.npy` file, in which arrayfs also shows arrays and takes them in."""

import ast
import re
from typing import Any

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.codecs.metadata import expect_shape
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.runtime.buffers import Bytes

NPY_MAGIC = b"\x93NUMPY"
PREFIX_BYTES = 12
_ALIGNMENT = 64
_PYTHON2_LONG = re.compile(r"(?<=[0-9])L(?=[,)])")


def locate_header(prefix: bytes, file_size: int) -> tuple[range, str]:
    if not prefix.startswith(NPY_MAGIC):
        raise Damaged("it does not start as a .npy file does" if prefix else "it is empty")
    if len(prefix) < PREFIX_BYTES:
        raise Damaged("truncated: it ends within its header")
    version = prefix[6]
    if version not in (1, 2, 3):
        raise Damaged(f"version {version} of the .npy format is not one that arrayfs knows")
    start = 10 if version == 1 else 12
    size = int.from_bytes(prefix[8:start], "little")
    if start + size > file_size:
        raise Damaged("truncated: it ends within its header")
    if size > limits.NPY_HEADER_BYTES:
        raise TooLarge(
            f"its header of {limits.human_size(size)} is over the limit of "
            f"{limits.human_size(limits.NPY_HEADER_BYTES)}"
        )
    return range(start, start + size), "utf-8" if version == 3 else "latin-1"


def parse_header(data: Bytes, encoding: str) -> Layout:
    try:
        header = _literal(str(data, encoding))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        raise Damaged(f"its header is not a plain dictionary: {brief(bytes(data))}") from error
    if not isinstance(header, dict) or header.keys() != {"descr", "fortran_order", "shape"}:
        raise Damaged(f"its header must hold descr, fortran_order and shape: {brief(bytes(data))}")
    if not isinstance(header["shape"], tuple) or not isinstance(header["fortran_order"], bool):
        raise Damaged(f"its header has a bad shape or fortran_order: {brief(bytes(data))}")
    shape = expect_shape(list(header["shape"]), "shape")
    order = range(len(shape))[:: -1 if header["fortran_order"] else 1]
    return Layout.dense(shape, _dtype(header["descr"]), order)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except SyntaxError:
        return ast.literal_eval(_PYTHON2_LONG.sub("", text))


def _dtype(descr: Any) -> DType:
    try:
        dtype = np.lib.format.descr_to_dtype(descr)
    except (TypeError, ValueError, LookupError, SyntaxError, OverflowError) as error:
        raise Damaged(f"the dtype {brief(descr)} is not one that NumPy knows") from error
    if dtype.hasobject:
        raise Damaged("it holds pickled Python objects, and loading a pickle would run code")
    if dtype.subdtype or not dtype.itemsize:
        raise Damaged(f"the dtype {brief(descr)} is no type of element")
    if dtype.itemsize > limits.ELEMENT_BYTES:
        raise TooLarge(
            f"an element of {limits.human_size(dtype.itemsize)} is over the limit of "
            f"{limits.human_size(limits.ELEMENT_BYTES)}"
        )
    return dtype


def npy_header(shape: tuple[int, ...], dtype: DType) -> bytes:
    """In the oldest version of the format that can hold it, which the most readers know."""
    descr = np.lib.format.dtype_to_descr(dtype)
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    body = text.encode()
    version = 3 if not text.isascii() else 2 if len(body) > 0xFFFF - _ALIGNMENT else 1
    width = 2 if version == 1 else 4
    body += b" " * (-(8 + width + len(body) + 1) % _ALIGNMENT) + b"\n"
    return NPY_MAGIC + bytes([version, 0]) + len(body).to_bytes(width, "little") + body
