"""Columns as arrays: their names, and integers that a float or an int64 cannot hold."""

import pytest

from arrayfs import DatasetWriter
from arrayfs.core.base.errors import Damaged, NotFound
from tests.support.inprocess import open_paths


def write(folder, kind, values, key="a"):
    with DatasetWriter(folder, {key: kind}) as writer:
        for value in values:
            writer.append({key: value})


@pytest.mark.parametrize(
    ("kind", "values", "dtype"),
    [
        ("int", [0, -200, 2**63 - 1], "int64"),
        ("int", [0, 200, 2**63 + 5], "uint64"),
        ("msgpack", [5, 2**63 + 1, 2**60 + 1], "uint64"),
        ("msgpack", [[2**63 + 1, 1], [2, 3]], "uint64"),
        ("msgpack", [[1, 0.5], [1e300, 2**60]], "float64"),
    ],
)
async def test_integers_are_exact(tmp_path, kind, values, dtype):
    write(tmp_path, kind, values)
    async with open_paths(tmp_path) as paths:
        column = await paths.load("@/columns/a")
    assert (column.tolist(), column.dtype) == (values, dtype)


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ([2**60 + 1, 0.5], NotFound),
        ([[2**63 + 1, -1]], NotFound),
        ([0.5] * 64 + [2**60 + 1], Damaged),
    ],
)
async def test_integers_are_never_rounded(tmp_path, values, error):
    write(tmp_path, "msgpack", values)
    async with open_paths(tmp_path) as paths:
        with pytest.raises(error, match="column"):
            await paths.load("@/columns/a")


async def test_a_slash_in_a_key_may_nest(tmp_path):
    write(tmp_path, "int", [3, 4], "image/class/label")
    async with open_paths(tmp_path) as paths:
        assert await paths.list("@/columns") == ["image%2Fclass%2Flabel"]
        assert await paths.list("@/columns/image/class") == ["label"]
        for name in "image%2Fclass%2Flabel", "image/class/label":
            assert (await paths.load(f"@/columns/{name}")).tolist() == [3, 4]
