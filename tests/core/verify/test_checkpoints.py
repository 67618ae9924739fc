"""`arrayfs verify` and `arrayfs info`."""

import hashlib
import io
import os
import pty
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import zarr
from zarr.codecs import Crc32cCodec

from arrayfs.core.base.errors import Damaged
from tests.core.formats.checkpoints.helpers import FIXTURES, audit, objects_in
from tests.support.inprocess import open_paths
from tests.support.mounts import ARRAYFS

MODEL = {"b\x1b[2J": np.arange(6, dtype="int16").reshape(2, 3), "a": np.ones(1500, "float32")}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


async def test_every_damaged_chunk_of_a_group_is_listed(tmp_path):
    group, values = zarr.open_group(tmp_path), np.arange(64).reshape(8, 8)
    for name in ("good", "bad"):
        group.create_array(name, data=values, chunks=(2, 4), compressors=[Crc32cCodec()])
    for key in ("0/1", "1/0", "3/1"):
        chunk = tmp_path / "bad/c" / key
        chunk.write_bytes(flipped(chunk.read_bytes(), 3))
    async with open_paths(tmp_path) as paths:
        found = await audit(paths, "@")
    assert (found.whole, found.digests) == (None, {"good": sha256(values)})
    assert sorted(found.faults) == [
        f"{tmp_path}/bad/c/{key}: the crc32c checksum does not match"
        for key in ("0/1", "1/0", "3/1")
    ]


async def test_a_change_to_any_stretch_of_tensorflow_data_is_found():
    objects = objects_in(FIXTURES / "tensorflow/run")
    for key in (key for key in objects if ".data-" in key):
        for at in range(0, len(objects[key]), 150):
            async with open_paths(objects | {key: flipped(objects[key], at)}) as paths:
                assert len((await audit(paths, "@")).faults) == 1, (key, at)


async def test_a_shared_torch_storage_is_checked_and_so_is_a_whole_read():
    data = (FIXTURES / "torch/state.pt").read_bytes()
    storage = zipfile.ZipFile(io.BytesIO(data)).read("state/data/0")
    async with open_paths({"m": flipped(data, data.index(storage))}) as paths:
        for view in ("m@", "m@/select=stepped/cast=float16"):
            (fault,) = (await audit(paths, view)).faults
            assert fault.endswith("member 'state/data/0': its CRC-32 checksum does not match")
        with pytest.raises(Damaged, match="checksum"):
            await paths.load("m@/base")


def test_verify_prints_digests_and_a_bar_on_a_terminal(tmp_path):
    safetensors.numpy.save_file(MODEL, tmp_path / "m")
    ours, theirs = pty.openpty()
    command, env = [ARRAYFS, "verify", tmp_path / "m"], os.environ | {"TERM": "xterm"}
    out = subprocess.check_output(command, stderr=theirs, env=env, text=True, timeout=40)
    os.close(theirs)
    assert "5.9/5.9 KiB" in os.read(ours, 1 << 16).decode()
    os.close(ours)
    lines = "".join(f"{sha256(MODEL[name])}  {name}\n" for name in sorted(MODEL))
    assert out == lines.replace("\x1b", "\\x1b") + f"{sha256(lines.encode())}  {tmp_path}/m\n"


def test_verify_lists_damage_and_fails(arrayfs, local):
    local.put_all(objects := objects_in(FIXTURES / "tensorflow"))
    key = "cut.data-00000-of-00001"
    local.put(key, flipped(flipped(objects[key], 0), len(objects[key]) - 1))
    result = arrayfs("verify", local.root / "cut", check=False)
    assert result.returncode == 1
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["DAMAGED"] * 2
    assert "2 damaged parts" in result.stderr


def test_info_is_a_table(arrayfs, tmp_path):
    safetensors.numpy.save_file(MODEL, tmp_path / "m")
    assert arrayfs("info", tmp_path / "m").stdout.splitlines()[2:] == [
        "name       dtype    shape   parameters  bytes",
        "a          float32  [1500]       1,500  6,000",
        "b\\x1b[2J   int16    [2, 3]           6     12",
        "2 tensors                        1,506  6,012",
    ]
    assert '"kind": "checkpoint"' in arrayfs("info", "--json", tmp_path / "m").stdout
