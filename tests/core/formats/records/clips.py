"""What the datasets in fixtures/ hold. scripts/make-granular-fixtures writes them."""

import numpy as np

CLIP_SPEC = {"frames": "bytes[]", "id": "int", "pose": "array", "tags": "utf8[]", "title": "utf8"}
CLIPS = [
    {
        "frames": [b"frame %d of %d" % (frame, number) for frame in range(3 * number)],
        "id": 1 + 20 * number,
        "pose": np.arange(6, dtype=np.float32).reshape(2, 3) * number,
        "tags": ["a", "größe"][: (number + 2) % 3],
        "title": f"clip {number}",
    }
    for number in range(5)
]
