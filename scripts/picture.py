"""Makes docs/images/view.png from files of a real mount: `.venv/bin/python -m scripts.picture`.

The volume is generated: cells around random points, with dark walls, bright nuclei and noise.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from PIL import Image, ImageDraw, ImageFont

TARGET = Path(__file__).parents[1] / "docs/images/view.png"
SHAPE, CELL = (150, 600, 600), 50
VIEWS = [
    ["slice=z=75", "downsample=2,2", "window=0,3000"],
    ["box=75,150:450,150:450", "window=3000,0"],
    ["slice=z=30:120", "downsample=90,2,2,max", "window=2000,4000"],
]
SIDE, MARGIN, LINE = 300, 16, 22


def plane(z: int, centres: np.ndarray, random: np.random.Generator) -> np.ndarray:
    y, x = np.ogrid[: SHAPE[1], : SHAPE[2]]
    nearest, second = np.full((2, *SHAPE[1:]), 1e4, np.float32)
    for cz, cy, cx in centres[abs(centres[:, 0] - z) < 1.5 * CELL]:
        rows, columns = (slice(max(0, at - 2 * CELL), at + 2 * CELL) for at in (cy, cx))
        distance = np.sqrt((z - cz) ** 2 + (y[rows] - cy) ** 2 + (x[:, columns] - cx) ** 2)
        near, far = nearest[rows, columns], second[rows, columns]
        np.minimum(far, np.maximum(near, distance), out=far)
        np.minimum(near, distance, out=near)
    walls, nuclei = np.tanh((second - nearest) / 3), np.exp(-((nearest / 12) ** 4))
    return (400 + 1400 * walls + 1800 * nuclei + random.normal(0, 90, SHAPE[1:])).clip(0)


def write_volume(path: Path) -> None:
    random = np.random.default_rng(0)
    corners = CELL * np.array(list(np.ndindex(*(size // CELL for size in SHAPE))))
    centres = corners + random.integers(0, CELL, corners.shape)
    volume = np.stack([plane(z, centres, random).astype("uint16") for z in range(SHAPE[0])])
    zarr.create_array(path, data=volume, chunks=(50, 100, 100), dimension_names=["z", "y", "x"])


def draw(mount: Path) -> None:
    size = (MARGIN + len(VIEWS) * (SIDE + MARGIN), SIDE + 2 * MARGIN + 5 * LINE)
    sheet, font = Image.new("L", size, 255), ImageFont.load_default(16)
    for number, view in enumerate(VIEWS):
        names, left = ["cells.zarr@", *view, "data.png"], MARGIN + number * (SIDE + MARGIN)
        with Image.open(mount.joinpath(*names)) as image:
            sheet.paste(image, (left, MARGIN))
        caption = "/\n".join(names)
        ImageDraw.Draw(sheet).text((left, SIDE + MARGIN + 8), caption, 0, font, spacing=6)
    sheet.save(TARGET, optimize=True)


def main() -> None:
    command = [sys.executable, "-m", "arrayfs"]
    with tempfile.TemporaryDirectory() as bucket, tempfile.TemporaryDirectory() as mount:
        write_volume(Path(bucket, "cells.zarr"))
        subprocess.run([*command, "mount", bucket, mount], check=True)
        try:
            draw(Path(mount))
        finally:
            subprocess.run([*command, "unmount", mount], check=True)


if __name__ == "__main__":
    main()
