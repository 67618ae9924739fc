"""Seeded mutations of each parser's input, in a process with caps on time and memory.

Checksums are mended after a mutation, or the parsers behind them would never see one.
Run it longer with `python -m tests.core.formats.checkpoints.test_fuzz ROUNDS`.
"""

import io
import random
import resource
import sys
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import bintensors.numpy
import google_crc32c
import numpy as np
import safetensors.numpy
import trio

from arrayfs.core.base.errors import ArrayfsError
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.checksums import masked_crc32c
from arrayfs.core.codecs.cursor import Cursor
from tests.core.formats.checkpoints.helpers import FIXTURES, handmade, objects_in
from tests.support.environment import CHECKOUT
from tests.support.inprocess import open_paths
from tests.support.mounts import run

ROUNDS = 60
SECONDS_EACH = 20
GROWTH_BYTES = 256 << 20
EXTREMES = [b"\0", b"\xff", b"\xff" * 9 + b"\1", b"\xfd" + b"\xff" * 8, b"-1", b"9" * 20, b"null"]


def mutate(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 1, 2, 5])):
        at, new = dice.randrange(len(data) or 1), dice.choice(EXTREMES)
        match dice.randrange(8):
            case 0:
                data[at : at + len(new)] = new
            case 1:
                data[at : at + 1] = new
            case 2:
                del data[at : at + dice.choice([1, 4, 10_000])]
            case 3:
                data[at:at] = data[dice.randrange(at + 1) :][:8]
            case _:
                data[at : at + 1] = bytes([sum(data[at : at + 1]) ^ 1 << dice.randrange(8)])
    return bytes(data)


def in_header(data, dice):
    end = 8 + int.from_bytes(data[:8], "little")
    return handmade(mutate(data[8:end], dice), data[end:])


def in_pickle(data, dice):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            member = old.read(name)
            new.writestr(name, mutate(member, dice) if name.endswith("data.pkl") else member)
    return out.getvalue()


def in_table(data, dice):
    """One data block comes first, and ends where the meta index starts."""
    size = Cursor(data[-48:]).varint() - 5
    block = mutate(data[:size], dice)[:size].ljust(size, b"\0") + bytes([dice.random() < 0.1])
    return block + masked_crc32c(block).to_bytes(4, "little") + data[size + 5 :]


def envelope(magic, body):
    data = magic + (len(body) + 18).to_bytes(8, "little") + b"\0\0" + body
    return data + google_crc32c.value(data).to_bytes(4, "little")


def body_of(data):
    return bytes(compression.unzstd(data[14:-4], 1 << 20))


def in_manifest(data, dice):
    return envelope(data[:4], mutate(body_of(data), dice))


def in_root_node(objects, dice):
    """A manifest of our own points to the mutated node, whose size has changed."""
    node = next(data for key, data in objects.items() if key.startswith("d/"))
    node = in_manifest(node, dice)
    size = bytes([len(node) & 127 | 128, len(node) >> 7])
    body = bytes(21) + b"\1\4\0root" + b"\1\1\0\0\0" + size
    return {"root": node, "manifest.ocdbt": envelope(objects["manifest.ocdbt"][:4], body)}


def targets():
    """The objects, the way in, and how to get changed objects."""
    model = {"a/b": np.ones((2, 3), "float32"), "c": np.arange(4), "d": np.zeros(0, "uint8")}
    flat = {"m.safetensors": safetensors.numpy.save(model, {"k": "v"})}
    flat["m.bt"] = bintensors.numpy.save(model, {"k": "v"})
    flat["i.bin.index.json"] = b'{"metadata":{},"weight_map":{"c":"m.bt","a/b":"m.bt","d":"m.bt"}}'
    torch, flow = objects_in(FIXTURES / "torch"), objects_in(FIXTURES / "tensorflow")
    three, t5x = objects_in(FIXTURES / "orbax/three"), objects_in(FIXTURES / "orbax/t5x")
    for objects, key, way, change in [
        (flat, "m.safetensors", None, mutate),
        (flat, "m.safetensors", None, in_header),
        (flat, "m.bt", None, mutate),
        (flat, "m.bt", None, in_header),
        (flat, "i.bin.index.json", None, mutate),
        (torch, "state.pt", None, mutate),
        (torch, "state.pt", None, in_pickle),
        (torch, "module.pt", None, in_pickle),
        (flow, "cut.index", None, mutate),
        (flow, "cut.index", None, in_table),
        (flow, "run/ckpt-1.index", None, in_table),
        (three, "manifest.ocdbt", "@", in_manifest),
        (three, "_METADATA", "@", mutate),
        (t5x, "checkpoint", "@", mutate),
    ]:
        yield objects, way or key + "@", lambda o, d, k=key, c=change: {k: c(o[k], d)}
    yield three, "@", in_root_node


async def exercise(objects, way):
    async with open_paths(objects) as paths:
        try:
            tensors = (await paths.info(way))["tensors"]
        except ArrayfsError:
            return "refused"
        for path in ["data.bt", *(f"{each['path']}/data.raw" for each in tensors.values())]:
            with suppress(ArrayfsError):
                await (await paths.node(f"{way}/{path}")).file().read(0, 1 << 16)
        return "opened"


async def fuzz(rounds):
    for number, (objects, way, change) in enumerate(targets()):
        outcomes = Counter()
        for seed in range(rounds):
            try:
                with trio.fail_after(SECONDS_EACH):
                    outcomes[
                        await exercise(objects | change(objects, random.Random(seed)), way)
                    ] += 1
            except BaseException as error:
                error.add_note(f"target {number} ({way}), seed {seed}")
                raise
        print(number, way, outcomes["refused"], outcomes["opened"])


def test_only_our_own_errors_come_out():
    report = run(sys.executable, "-m", __name__, ROUNDS, cwd=CHECKOUT, timeout=110).stdout
    counts = [[int(word) for word in line.split()[2:]] for line in report.splitlines()]
    assert len(counts) == len(list(targets()))
    assert all(refused for refused, _ in counts)
    assert sum(opened for _, opened in counts) > ROUNDS  # So mutations do reach the tensors.


if __name__ == "__main__":
    trio.run(exercise, objects_in(FIXTURES / "orbax/three"), "@")  # Imports and pools come first.
    used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + 4 * GROWTH_BYTES,) * 2)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    trio.run(fuzz, int(sys.argv[1]))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < GROWTH_BYTES >> 10
