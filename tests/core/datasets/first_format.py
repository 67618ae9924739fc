"""What `fixtures/format-1` holds. It was written once, and must never be written again."""

import numpy as np

from arrayfs import Box, Link, Media, Polygon

IMAGE = Media(bytes(range(256)), "jpg")
FIRST = {n: {"n": n, "text": f"row {n}" * 3} for n in range(-2, 300)} | {
    "a": {
        "scalars": [None, True, 1.5, b"\0", "é", 1 << 70],
        "long": "x" * 600,
        "blob": bytes(700),
        "tokens": list(range(400)),
        "small": np.arange(3, dtype="<i2"),
        "large": np.arange(200, dtype="<f4").reshape(2, 100),
        "shapes": {"box": Box(1, 2, 3, 4.5, "cat"), 7: Polygon([(0, 0), (1, 2)], closed=False)},
        "frames": [Media(b"1", "png", mask=True), IMAGE],
        "linked": Media(Link("/tmp/format-1.wav", 2, 5)),
    },
    "z": {"image": IMAGE},
}
VERSIONS = {"v0": FIRST, "v1": {key: row for key, row in FIRST.items() if key != 7} | {5: {}}}
