"""Remakes the fixtures of builds with Hugging Face's `datasets`, which is too large to be locked.

Run it as `python scripts/hub_fixtures.py` where `datasets` and Pillow are installed.
"""

import io
import shutil
import wave
from pathlib import Path

import datasets
import PIL.Image
import yaml

FIXTURES = Path(__file__).resolve().parents[1] / "tests/core/api/datasets/sources/fixtures"


def sound() -> bytes:
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16))
    return out.getvalue()


def split(numbers: range) -> datasets.Dataset:
    pets = datasets.ClassLabel(names=["cat", "007", "no"])
    features = datasets.Features(
        image=datasets.Image(),
        frames=datasets.List(datasets.Image()),
        label=pets,
        objects=datasets.Sequence({"category": pets, "area": datasets.Value("float32")}),
        grid=datasets.Array2D((2, 2), "int16"),
        audio={"bytes": datasets.Value("binary"), "path": datasets.Value("string")},
    )
    rows = [
        {
            "image": PIL.Image.new("L", (2, 2), n),
            "frames": [PIL.Image.new("L", (1, 1), n)] * n,
            "label": n if n < 3 else -1,
            "objects": {"category": [2, 0], "area": [0.5, n]},
            "grid": [[n, 1], [2, 3]],
            "audio": {"bytes": sound(), "path": "a.wav"},
        }
        for n in numbers
    ]
    # Encoding a sound would need PyTorch; casting does not.
    return datasets.Dataset.from_list(rows, features).cast_column("audio", datasets.Audio())


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    both = datasets.DatasetDict(train=split(range(3)), test=split(range(3, 4)))
    both.save_to_disk(FIXTURES / "saved")
    for name, shards in {"train": 2, "test": 1}.items():
        for at in range(shards):
            path = FIXTURES / f"hub/data/{name}-{at:05}-of-{shards:05}.parquet"
            both[name].shard(shards, at).to_parquet(path)
    files = [{"split": name, "path": f"data/{name}-*"} for name in both]
    card = {
        "dataset_info": {"features": both["train"].features._to_yaml_list()},
        "configs": [{"config_name": "default", "data_files": files}],
    }
    (FIXTURES / "hub/README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")


if __name__ == "__main__":
    main()
