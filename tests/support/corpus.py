"""Samples by the real producers, kept in ../shared/corpus. Without them their tests do not exist.

A sample is a folder with `data/` and an `expect.json`. That lists `arrays` (path, dtype, shape,
sha256) or, for a damaged sample, the object to `refuse` and a word of the `cause`.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.environment import CHECKOUT

ROOT = CHECKOUT.parent / "shared" / "corpus"


@dataclass(frozen=True)
class Sample:
    name: str  # Its path under ROOT.
    path: Path
    expect: dict


def samples(*patterns):
    files = sorted(file for pattern in patterns for file in ROOT.glob(f"{pattern}/expect.json"))
    return [
        Sample(str(file.parent.relative_to(ROOT)), file.parent, json.loads(file.read_text()))
        for file in files
    ]


def each(chosen):
    """Runs a test with each `sample`. With none, drops it, where `parametrize` would skip it."""
    if not chosen:
        return lambda test: None
    return pytest.mark.parametrize("sample", chosen, ids=lambda sample: sample.name)
