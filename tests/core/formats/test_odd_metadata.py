"""Every field of each format's metadata, replaced in turn by values that do not belong there."""

import copy
import json
from contextlib import suppress

import pytest

from arrayfs.core.base.errors import ArrayfsError
from tests.core.formats import test_n5, test_precomputed, test_zarr_conventions
from tests.core.formats.stores import under
from tests.support.inprocess import open_paths

ODD = [None, True, -1, 0, 2**62, 10**400, 1.5, float("nan"), "", "\0", [], [[]], {}]


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in list(keys)[: 1 if isinstance(value, list) else None]:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def replaced(document, path, value):
    holder = document = copy.deepcopy(document)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return json.dumps(document).encode()


def n5():
    units = {"axes": list("xyz"), "units": ["nm"] * 3, "resolution": [1, 2, 3]}
    return test_n5.dataset(test_n5.CUBE[:4, :4, :4], **units), "attributes.json"


def precomputed():
    values, scale = test_precomputed.KINDS["segmentation"]
    sharding = test_precomputed.sharding()
    return test_precomputed.volume(values, sharding=sharding, **scale), "info"


def ome():
    return test_zarr_conventions.ome(), ".zattrs"


@pytest.mark.parametrize("make", [n5, precomputed, ome])
async def test_only_our_errors_come_out(make):
    objects, name = make()
    document, tried, readable = json.loads(objects[name]), 0, 0
    for path in places(document):
        mutants = {}
        for number, value in enumerate(ODD):
            mutants |= under(number, objects | {name: replaced(document, path, value)})
        async with open_paths(mutants) as paths:
            for number in range(len(ODD)):
                tried += 1
                with suppress(ArrayfsError):
                    await paths.info(f"{number}@")
                    await paths.load(f"{number}@/slice=:2,:2,:2")
                    readable += 1
    assert 0 < readable < tried
