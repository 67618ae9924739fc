"""`.npy` and `.npz` files as NumPy writes them."""

import io
import random
import zipfile
from contextlib import suppress

import numpy as np
import pytest

from arrayfs.core.base.errors import Damaged, TooLarge
from tests.core.formats.stores import CountingBackend, load
from tests.support.inprocess import open_paths
from tests.support.samples import noise, ramp

CUBE = ramp((5, 4, 3))
RECORD = np.dtype([("é漢", "u1"), ("at", ">f8", (2,)), ("in", [("a", ">i2")])], align=True)
ARRAYS = {
    "plain": CUBE,
    "fortran": np.asfortranarray(CUBE.astype(">f4")),
    "scalar": np.array(3 + 1j),
    "empty": np.zeros((0, 3), "i8"),
    "text": np.array(["é", "long"], ">U4"),
    "dates": np.array(["2020-01-01", "NaT"], ">M8[D]"),
    "bool": CUBE > 9,
}


def npy(values, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, values, version)
    return buffer.getvalue()


def npz(arrays, save=np.savez):
    buffer = io.BytesIO()
    save(buffer, **arrays)
    return buffer.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text.encode() + data


def assert_same(found, values):
    np.testing.assert_array_equal(found, values.astype(values.dtype.newbyteorder("<")), strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
async def test_npy_is_known_by_its_content(version):
    async with open_paths({name: npy(a, version) for name, a in ARRAYS.items()}) as paths:
        for name, values in ARRAYS.items():
            assert_same(await paths.load(f"{name}@"), values)
        assert_same(await paths.load("fortran@/slice=1:,::2"), ARRAYS["fortran"][1:, ::2])


async def test_content_counts_before_the_name():
    async with open_paths({"a.npy": npz({"x": CUBE}), "b.npz": npy(CUBE)}) as paths:
        assert_same(await paths.load("a.npy@/x"), CUBE)
        assert_same(await paths.load("b.npz@"), CUBE)


async def test_a_structure_loses_its_padding():
    values = np.zeros(3, RECORD)
    values["é漢"], values["at"], values["in"]["a"] = [1, 2, 3], ramp((3, 2)), [-1, 0, 300]
    found = await load({"a": npy(values, (3, 0))}, "a@")
    assert found.dtype.itemsize == 19
    assert (found.astype(RECORD) == values).all()


async def test_a_header_by_python_2():
    text = "{'descr': '<u2', 'fortran_order': False, 'shape': (5L, 4L, 3L), }"
    assert_same(await load({"a": with_header(text, CUBE.tobytes())}, "a@"), CUBE)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
async def test_npz(save):
    arrays = ARRAYS | {"a/b/c": CUBE, "plain/under": CUBE + 1, "info.json": CUBE + 2}
    arrays |= {"large": ramp((700, 1000)), "pickled": np.array([{}])}
    async with open_paths({"any": npz(arrays, save)}) as paths:
        assert (await paths.info("any@"))["kind"] == "group"
        renamed = {"plain/under": "plain%2Funder", "info.json": "%69nfo.json"}
        listed = {renamed.get(name, name).partition("/")[0] for name in arrays}
        assert set(await paths.list("any@")) == {"info.json", *listed}
        with pytest.raises(Damaged, match=r"pickled\.npy.*pickle"):
            await paths.node("any@/pickled")
        del arrays["pickled"]
        for name, values in arrays.items():
            assert_same(await paths.load(f"any@/{renamed.get(name, name)}"), values)


async def test_other_members_are_files_and_other_zips_are_no_npz():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("notes.txt", "hello")
    async with open_paths(dict.fromkeys(["a.npz", "a.zip"], buffer.getvalue())) as paths:
        assert await paths.read("a.npz@/notes.txt") == b"hello"
        assert [(await paths.info(f"a.{each}@"))["format"] for each in ("npz", "zip")] == [
            "npz",
            "zip",
        ]


@pytest.mark.parametrize("path", ["a.npy@", "a.npz@/big"])
async def test_a_slice_is_read_by_range(path):
    big = np.frombuffer(noise(16 << 20), "u1").reshape(4096, 4096)
    backend = CountingBackend({"a.npy": npy(big), "a.npz": npz({"big": big})})
    assert_same(await load(backend, f"{path}/slice=2000:2010"), big[2000:2010])
    assert backend.fetched() < 1 << 20


def header(descr="'<u2'", shape="(3,)"):
    return with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", bytes(6))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.npy", b"", "empty"),
        ("a.npy", b"1, 2, 3, 4, 5, 6", "does not start"),
        ("a.npy", npy(CUBE)[:50], "ends within its header"),
        ("a.npy", npy(CUBE)[:-1], "needs 120 bytes and has 119"),
        ("a.npy", npy(np.array([None])), "pickle"),
        ("a.npy", header(descr="[('a', 'O')]"), "pickle"),
        ("a.npy", header(descr="print(1)"), "not a plain dictionary"),
        ("a.npy", header(descr="'S0'"), "no type of element"),
        ("a.npy", header(shape="(-1,)"), "below 0"),
        ("a.npy", header(shape=f"({2**62}, {2**62})"), "truncated"),
        ("a.npy", with_header("[" * 9999), "not a plain dictionary"),
        ("a.npz", npz({"x": CUBE})[:-30], "zip directory"),
        ("a.npz", npz({"x": CUBE}).replace(CUBE.tobytes(), (CUBE + 1).tobytes()), "CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_damage_is_named(name, data, cause):
    with pytest.raises(Damaged, match=f"{name}.*{cause}"):
        await load({name: data}, f"{name}@/x" if name == "a.npz" else f"{name}@")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_mutated_headers_raise_only_our_errors():
    data, chance, mutants = npy(np.zeros(3, RECORD), (3, 0)), random.Random(0), {}
    for number in range(400):
        mutant = bytearray(data)
        mutant[chance.randrange(6, data.index(b"}"))] = chance.choice(b"()[],'-09OUVS \0\xff")
        mutants[f"{number}.npy"] = bytes(mutant)
    readable = 0
    async with open_paths(mutants) as paths:
        for name in mutants:
            with suppress(Damaged, TooLarge):
                await paths.read(f"{name}@/data.raw")
                readable += 1
    assert 0 < readable < 200
