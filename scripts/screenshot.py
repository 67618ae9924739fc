"""Makes docs/images/viewer.png with a real browser: `.venv/bin/python -m scripts.screenshot`.

The dataset is generated: balls and blocks on a table, each with its box and its part of a mask.
"""

import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import arrayfs
from scripts.browser import chromium, viewing
from scripts.fakestore import Server

TARGET = Path(__file__).parents[1] / "docs/images/viewer.png"
WIDTH, HEIGHT = 480, 360
WALLS = ["#dfe7ef", "#efe6d8", "#dcebdd", "#e9dfee"]
TABLES = ["#8d99a8", "#a8927a", "#7f9c8b"]
NAMES = ["ball", "block", "cone"]


def encoded(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return stream.getvalue()


def scene(seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    image, mask = (
        Image.new("RGB", (WIDTH, HEIGHT), WALLS[seed % 4]),
        Image.new("L", (WIDTH, HEIGHT)),
    )
    ImageDraw.Draw(image).rectangle((0, 220, WIDTH, HEIGHT), TABLES[seed % 3])
    boxes = []
    for place in sorted(random.permutation(3)[: random.integers(2, 4)].tolist()):
        kind, side = int(random.integers(3)), int(random.integers(80, 135))
        x, y = 18 + 152 * place, int(random.integers(250, 340)) - side
        ImageDraw.Draw(image).ellipse((x, y + side - 10, x + side + 14, y + side + 8), "#5d6470")
        for pen, colour in (ImageDraw.Draw(image), "#fafafa"), (ImageDraw.Draw(mask), kind + 1):
            if NAMES[kind] == "cone":
                pen.polygon([(x, y + side), (x + side / 2, y), (x + side, y + side)], colour)
            else:
                pen.rounded_rectangle((x, y, x + side, y + side), 10 if kind else side // 2, colour)
        boxes.append(arrayfs.Box(x, y, side, side, NAMES[kind]))
    caption = ", ".join(f"a {box.label}" for box in boxes)
    return {
        "image": arrayfs.Media(encoded(image), "png"),
        "classes": arrayfs.Media(encoded(mask), "png", mask=True),
        "caption": caption,
        "boxes": boxes,
    }


def write_scenes(folder: Path) -> None:
    with arrayfs.VersionedDataset(folder, create=True) as dataset:
        for first, message in (0, "First scenes"), (120, "Twice the scenes"):
            for number in range(first, first + 120):
                dataset[f"scene-{number:03}"] = scene(number)
            dataset.commit(message)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        write_scenes(Path(home, "lab-data/scenes"))
        with (
            Server(Path(home)) as server,
            viewing("gs://lab-data", "--endpoint", server.url, "--anonymous") as (address, _),
            chromium() as browser,
        ):
            page = browser.new_page(viewport={"width": 1040, "height": 738})
            page.goto(f"{address}#/scenes@/shuffle=7", wait_until="networkidle")
            Image.open(io.BytesIO(page.screenshot())).save(TARGET, optimize=True)


if __name__ == "__main__":
    main()
