"""The views of a record dataset. Each numbers its records anew from 0."""

from typing import Any
from urllib.parse import unquote

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.content import Verb
from arrayfs.core.model.records.order import Order, Shuffle
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.splits import SPLIT_VERBS
from arrayfs.core.views.arguments import parse_integer, parse_slice, split_arguments


def _reordered(records: Records, order: Order) -> Records:
    return Records(records.dataset, order, records.keys)


def _position(records: Records, text: str) -> int:
    index = parse_integer(text, "an index")
    if not -records.length <= index < records.length:
        raise BadRequest(f"index {index} is out of bounds for {records.length} records")
    return index % records.length


async def slice_view(records: Records, arguments: str) -> Records:
    item, *more = split_arguments(arguments)
    if more or item.count(":") > 2:
        raise BadRequest("records have one axis, which takes start:stop:step or an index")
    if ":" not in item:
        start = _position(records, item)
        return _reordered(records, records.order.sliced(slice(start, start + 1)))
    return _reordered(records, records.order.sliced(parse_slice(item)))


async def take_view(records: Records, arguments: str) -> Records:
    positions = [_position(records, item) for item in split_arguments(arguments)]
    return _reordered(records, records.order.then(positions))


async def shard_view(records: Records, arguments: str) -> Records:
    items = split_arguments(arguments)
    if len(items) < 2 or items[2:] not in ([], ["even"]):
        raise BadRequest("it takes a shard, a number of shards, and perhaps the word even")
    shard, count = parse_integer(items[0], "the shard"), parse_integer(items[1], "the count")
    if not 0 <= shard < count:
        raise BadRequest(f"there is no shard {shard} among {count}, which are counted from 0")
    stop = records.length - records.length % count if items[2:] else None
    return _reordered(records, records.order.sliced(slice(shard, stop, count)))


async def shuffle_view(records: Records, arguments: str) -> Records:
    items = [parse_integer(item, "a seed or an epoch") for item in split_arguments(arguments)]
    if len(items) > 2 or min(items) < 0:
        raise BadRequest("it takes a seed and perhaps an epoch, neither below 0")
    shuffle = Shuffle(records.length, items[0], items[1] if items[1:] else 0)
    shuffle.check(records.engine, records.name)
    return _reordered(records, records.order.then(shuffle))


async def select_view(records: Records, arguments: str) -> Records:
    keys = [
        item if item in records.columns else unquote(item) for item in split_arguments(arguments)
    ]
    for key in keys:
        # A feature may be missing from the first records, which are all that `columns` knows.
        if not key or not records.may_have(key):
            known = brief(list(records.columns), 300)
            raise BadRequest(f"there is no column {brief(key)}; the columns are {known}")
    return Records(records.dataset, records.order, keys)


RECORD_VERBS: list[Verb[Any]] = [
    Verb("slice", Records, "slice=1000:2000", slice_view),
    Verb("take", Records, "take=7,2,9", take_view),
    Verb("shard", Records, "shard=I,N[,even]", shard_view),
    Verb("shuffle", Records, "shuffle=SEED[,EPOCH]", shuffle_view),
    Verb("select", Records, "select=KEY,KEY", select_view),
    *SPLIT_VERBS,
]
