"""Stored pictures, masks and small arrays as something that a browser can show, at a given size."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from arrayfs.core.base.errors import ArrayfsError, Damaged, TooLarge, naming
from arrayfs.core.base.limits import MiB, human_size
from arrayfs.core.codecs.npy import NPY_MAGIC
from arrayfs.daemon.http import Reply, Request
from arrayfs.daemon.viewer.files import read_start
from arrayfs.daemon.viewer.nodes import NodeCache, Path

_PIXELS = 64_000_000
_STORED_BYTES = 128 * MiB
_LOOKUP_BYTES = 6 * MiB  # A guess: the size of a record's array is found by converting it.
_LARGEST_SIDE = 8192
_PIXEL_BYTES = 12  # Memory for the decoded, converted and resized copies of a pixel.
# Only these are allowed, since some of Pillow's other formats run external programs.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")
_NATIVE = ("JPEG", "PNG", "GIF", "WEBP")
_ORIENTATION, _TILE_WIDTH, _TILE_LENGTH = 274, 322, 323

# Our own limit on pixels is lower than Pillow's, and odd metadata is no matter for the terminal.
warnings.filterwarnings("ignore", module=r"PIL\.")
logging.getLogger("PIL").setLevel(logging.CRITICAL)


def is_picture(shape: Sequence[int], kind: str) -> bool:
    """Whether an array of that shape and kind of element can be drawn."""
    if kind not in "biuf" or len(shape) not in (2, 3):
        return False
    if len(shape) == 3 and shape[2] not in (1, 3, 4):
        return shape[0] in (1, 3) and min(shape[1:]) > 4
    return min(shape[:2]) > 4


async def picture(nodes: NodeCache, path: Path, request: Request) -> Reply:
    side, as_mask = max(1, request.number("side", 256, _LARGEST_SIDE)), "mask" in request.query
    async with nodes.memory.reserve(0, _LOOKUP_BYTES):
        node, engine = await nodes.file(path), nodes.engine
    with naming(nodes.name(path)):
        if node.size > _STORED_BYTES:
            raise TooLarge(
                f"{human_size(node.size)} is over the limit of {human_size(_STORED_BYTES)} "
                "for a picture"
            )
    await request.until_sent.enter_async_context(nodes.memory.reserve(node.size, 4 * side**2))
    data = await read_start(node, node.size)
    with naming(nodes.name(path)):
        source = await engine.compute(lambda: _open(data), len(data))
        pixels = source.size if isinstance(source, np.ndarray) else math.prod(source.size)
        return await engine.compute(
            lambda: _render(source, data, side, as_mask), _PIXEL_BYTES * pixels
        )


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise TooLarge(f"it has more pixels than the limit of {_PIXELS:,}") from error
    except UnidentifiedImageError as error:
        raise Damaged(f"it is no picture in {', '.join(_FORMATS)}") from error
    except ArrayfsError:
        raise
    except Exception as error:  # Each decoder has its own ways of failing.
        raise Damaged(f"the picture cannot be decoded: {error}") from error


def _open(data: bytes) -> Image.Image | NDArray[Any]:
    """Read the header and check the limits, without decoding any pixel."""
    with _decoding():
        if data.startswith(NPY_MAGIC):
            return _open_array(data)
        Image.init()
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        tags = getattr(image, "tag_v2", {})  # A TIFF's tiles may be larger than itself.
        for width, height in image.size, (tags.get(_TILE_WIDTH, 0), tags.get(_TILE_LENGTH, 0)):
            if int(width) * int(height) > _PIXELS:
                raise TooLarge(f"{width} × {height} pixels are over the limit of {_PIXELS:,}")
    return image


def _open_array(data: bytes) -> NDArray[Any]:
    stream, npy = io.BytesIO(data), np.lib.format
    is_first = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if not is_picture(shape, dtype.kind):
        raise Damaged(f"an array of {dtype} and shape {list(shape)} is no picture")
    values = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
    values = values.reshape(shape, order="F" if is_fortran else "C")
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4):
        values = np.moveaxis(values, 0, 2)
    return values[..., 0] if values.shape[2:] == (1,) else values


def _render(source: Image.Image | NDArray[Any], data: bytes, side: int, as_mask: bool) -> Reply:
    with _decoding():
        if isinstance(source, np.ndarray):
            height, width = source.shape[:2]
            image = _mask(source, side) if as_mask else Image.fromarray(_levels(source))
            return _encode(image, side, (width, height), lossy=False)
        is_turned = source.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
        size = (source.height, source.width) if is_turned else source.size
        is_deep = source.mode.startswith(("I", "F"))
        if source.format in _NATIVE and max(size) <= side and not (as_mask or is_deep):
            source.load()  # Decode it anyway, so that damage is reported with its cause.
            return _reply(data, source.format, size)
        source.draft(None, (side, side))
        ImageOps.exif_transpose(image := source, in_place=True)
        if as_mask:
            image = _mask(np.asarray(image), side)
        elif is_deep:
            image = Image.fromarray(_levels(np.asarray(image)))
        elif image.mode not in ("L", "RGB"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return _encode(image, side, size, lossy=source.format == "JPEG" and not as_mask)


def _levels(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale values to 0..255 by their minimum and maximum. uint8 values stay as they are."""
    if values.dtype == np.uint8:
        return values
    with np.errstate(all="ignore"):
        levels = values.astype(np.float32)
        finite = np.isfinite(levels)
        low = levels.min(where=finite, initial=np.inf)
        high = levels.max(where=finite, initial=-np.inf)
        levels -= low
        levels *= 255 / (high - low)
        return np.nan_to_num(levels, copy=False).clip(0, 255).round().astype(np.uint8)


def _mask(classes: NDArray[Any], side: int) -> Image.Image:
    """Class 0 is clear, and each other has a colour of its own. A coloured mask keeps its own."""
    shrink = max(1, max(classes.shape[:2]) / side)
    middles = [np.arange(shrink / 2, size, shrink).astype(int) for size in classes.shape[:2]]
    classes = classes[np.ix_(*(each if len(each) else np.zeros(1, int) for each in middles))]
    if classes.ndim == 3:
        colours = classes[..., :3] if classes.shape[2] > 2 else classes[..., :1]
        if (colours != colours[..., :1]).any():
            return Image.fromarray(np.dstack([_levels(colours), colours.any(2) * np.uint8(255)]))
        classes = colours[..., 0]
    with np.errstate(invalid="ignore"):
        numbers = (classes.round() if classes.dtype.kind == "f" else classes).astype(np.int64)
    hues = (numbers * 157 + 200).astype(np.uint8)  # The golden angle keeps neighbours apart.
    bands = hues, np.full_like(hues, 220), np.full_like(hues, 255)
    image = Image.merge("HSV", [Image.fromarray(band) for band in bands]).convert("RGBA")
    image.putalpha(Image.fromarray((numbers != 0) * np.uint8(255)))
    return image


def _encode(image: Image.Image, side: int, size: tuple[int, int], lossy: bool) -> Reply:
    image.thumbnail((side, side))
    format, encoded = "JPEG" if lossy else "PNG", io.BytesIO()
    image.save(encoded, format, quality=88, compress_level=1)
    return _reply(encoded.getvalue(), format, size)


def _reply(data: bytes, format: str, size: tuple[int, int]) -> Reply:
    headers = {"X-Width": str(size[0]), "X-Height": str(size[1])}
    return Reply(data, f"image/{format.lower()}", headers=headers)
