"""A bucket with one of everything that the viewer shows."""

import io
import json
import os
import struct
import wave
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

import arrayfs
from tests.support.samples import noise

# ffmpeg -f lavfi -i testsrc=d=4:s=96x64:r=2 -g 2 -b:v 8k -bitexact clip.webm
CLIP = Path(__file__).with_name("clip.webm").read_bytes()
BLOB = noise(300_000)
MARKUP = '<img src=x onerror="document.title=1"><b id="injected">bold'
SCRIPT = "<script>document.documentElement.setAttribute('ran', 1)</script>"
SVG = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9">{SCRIPT}</svg>'
ODD_NAMES = [MARKUP, 'a"b\r\nX-Extra: 1.bin', "50% #1?.txt", "é 猫", "caf\udce9"]
VOLUME = np.arange(8 * 48 * 64, dtype="uint16").reshape(8, 48, 64)
RED, BLUE = (200, 0, 0), (0, 0, 200)


def encoded(values, format="PNG", **options):
    stream = io.BytesIO()
    Image.fromarray(values).save(stream, format, **options)
    return stream.getvalue()


def saved(values):
    np.save(stream := io.BytesIO(), values)
    return stream.getvalue()


def plain(colour, height=60, width=80):
    return np.full((height, width, 3), colour, np.uint8)


def mask():
    classes = np.zeros((60, 80), np.uint8)
    classes[:, 40:] = 1
    return classes


def claiming(width, height):
    """A small PNG whose header claims that size."""
    png = encoded(mask())
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def sound():
    """A silent second, then a loud one."""
    samples = np.sin(np.arange(16000) / 3) * 20000 * (np.arange(16000) >= 8000)
    stream = io.BytesIO()
    with wave.open(stream, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return stream.getvalue()


def zarr_metadata(shape, chunks, fill=0):
    return json.dumps(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": "uint16",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": fill,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
            "dimension_names": ["z", "y", "x"],
        }
    )


def _files():
    import safetensors.numpy

    tensors = {f"layer.{n:03}.bias": np.full(3, n, "float32") for n in range(210)}
    tensors["head/weight"] = np.arange(48, dtype="float16").reshape(6, 8)
    levels = [{"path": name} for name in "01"]
    return {
        "files/blob.bin": BLOB,
        "files/empty.txt": b"",
        "files/page.html": SCRIPT,
        "files/drawing.svg": SVG,
        "files/phone.HEIC": b"\0\0\0\x18ftypheic" + bytes(20),
        "files/clip.webm": CLIP,
        "files/bomb.png": claiming(9000, 9000),
        "files/larger-bomb.png": claiming(90_000, 90_000),
        "files/cut.png": encoded(np.frombuffer(BLOB, "u1").reshape(500, 600))[:5000],
        "files/broken.safetensors": b"\xff" * 20,
        **{f"names/{name}": f"text {number}" for number, name in enumerate(ODD_NAMES)},
        **{f"many/{number:03}": b"" for number in range(230)},
        "model.safetensors": safetensors.numpy.save(tensors),
        "vol.zarr/zarr.json": zarr_metadata(VOLUME.shape, [4, 48, 64]),
        **{f"vol.zarr/c/{n}/0/0": VOLUME[4 * n : 4 * n + 4].tobytes() for n in range(2)},
        "words.npy": saved(np.array(["a", "<b>"] * 600)),
        "torn.zarr/zarr.json": zarr_metadata([2, 8, 8], [1, 8, 8]),
        "torn.zarr/c/1/0/0": b"short",
        "petabyte.zarr/zarr.json": zarr_metadata([1 << 10, 1 << 20, 1 << 20], [64] * 3, 7),
        "levels.zarr/zarr.json": json.dumps(
            {
                "zarr_format": 3,
                "node_type": "group",
                "attributes": {"multiscales": [{"datasets": levels}]},
            }
        ),
        "levels.zarr/0/zarr.json": zarr_metadata([4, 1200, 1200], [1, 600, 600], 10),
        "levels.zarr/1/zarr.json": zarr_metadata([4, 600, 600], [1, 600, 600], 11),
        "huge/spec.json": '{"text": "utf8"}',
        "huge/text.bag": b"",
        "huge/text.idx": b"",
    }


def write_versions(folder):
    def pet(colour, name):
        return {"photo": arrayfs.Media(encoded(plain(colour)), "png"), "name": name}

    with arrayfs.VersionedDataset(folder, create=True) as pets:
        for key in "abc":
            pets[key] = pet(RED, f"pet {key}")
        pets.commit("First", tags=["gold"])
        del pets["a"]
        pets["b"] = pet(BLUE, "renamed")
        pets[MARKUP] = pet(RED, "new") | {
            "fur": arrayfs.Media(encoded(mask()), "png", mask=True),
            "nose": arrayfs.Box(1, 2, 3, 4, "nose"),
            "far": arrayfs.Media(arrayfs.Link(Path(__file__).with_name("clip.webm"))),
        }
        pets.commit(MARKUP)


def blot():
    values = np.zeros((60, 80), bool)
    values[5:50, 30:33] = values[20:24, 33:36] = values[:, 40:50] = values[:9, 50] = True
    return values


def write_coco(folder):
    packed, stripes = b"]h1]1?000?gNj0000l6mb0[_1", b"111" + b"0" * 4797  # By pycocotools.
    changes = np.flatnonzero(np.diff(blot().ravel("F"))) + 1
    listed = np.diff([0, *changes, 4800]).tolist()
    with arrayfs.VersionedDataset(folder, create=True) as coco:
        for key, counts in enumerate([listed, packed.decode(), packed, stripes, [1, 2]]):
            coco[key] = {
                "photo": arrayfs.Media(encoded(plain(RED)), "png"),
                "objects": [{"segmentation": {"size": [60, 80], "counts": counts}}],
                "bbox": [30, 5, 6, 9],
                "label": "cat",
            }
        coco.commit()


def write_bucket(root):
    for name, data in _files().items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    os.truncate(root / "huge/text.idx", 8 * 100_000_000)

    spec = {"image": "png", "mask": "png", "objects": "msgpack", "text": "utf8", "id": "int"}
    with arrayfs.DatasetWriter(root / "photos", spec) as writer:
        for number in range(26):
            writer.append(
                {
                    "image": b"no picture" if number == 25 else encoded(plain(RED)),
                    "mask": encoded(mask()),
                    "objects": {"bbox": [[10, 20, 25, 30]], "category": [f"<i>cat {number}"]},
                    "text": MARKUP,
                    "id": 2**62 + number,
                }
            )
    write_versions(root / "pets")
    write_coco(root / "coco")
    spec = {"sound": "wav", "film": "webm", "depth": "array", "frames": "bytes[]"}
    with arrayfs.DatasetWriter(root / "media", spec) as writer:
        depth = np.linspace(-1, 1, 80, dtype="float32") * np.ones((60, 1), "float32")
        frames = [encoded(plain(BLUE), "JPEG")] * 70
        writer.append({"sound": sound(), "film": CLIP, "depth": depth, "frames": frames})
