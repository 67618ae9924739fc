"""Small data that would take much memory or time is refused before it does."""

import bz2
import gzip
import io
import lzma
import tracemalloc
import zlib

import msgpack
import pytest

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.metadata import parse_json
from arrayfs.core.formats.pytorch.pickles import parse_pickle
from arrayfs.core.formats.pytorch.state_dict import StateDict
from arrayfs.core.model.records.values import decode_msgpack
from arrayfs.fusefs.failures import Failures

MIB = 1 << 20
STREAMS = [
    (gzip.compress, compression.gunzip),
    (zlib.compress, compression.unzlib),
    (bz2.compress, compression.unbz2),
    (lambda data: lzma.compress(data, preset=0), compression.unlzma),
    (compression.zstd.compress, compression.unzstd),
]


@pytest.mark.parametrize(("pack", "unpack"), STREAMS)
def test_a_stream_that_grows_much_is_measured_first(pack, unpack, monkeypatch):
    monkeypatch.setattr(compression, "_TRUSTED_BYTES", 1 << 16)
    monkeypatch.setattr(compression, "_PART_BYTES", 1 << 16)
    plain = (b"a" * 4095 + b"b") * 512
    data = pack(plain) * 3
    assert unpack(data + b"\0\0", 6 * MIB) == plain * 3
    with pytest.raises(Damaged, match="truncated"):
        unpack(data[:-9], 6 * MIB)
    tracemalloc.start()
    try:
        with pytest.raises(Damaged, match="holds more than"):
            unpack(data, 6 * MIB - 1)
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


def test_lists_are_counted(monkeypatch):
    monkeypatch.setattr(limits, "CONTAINERS", 100)
    with pytest.raises(TooLarge, match="100 lists"):
        parse_json(b'{"a": [%b[]]}' % (b"[]," * 100))
    with pytest.raises(TooLarge, match="100 lists"):
        decode_msgpack(msgpack.packb([[], {}] * 50))
    points = [[0.5, 1.5]] * 1000
    assert decode_msgpack(msgpack.packb(points)) == points


def test_a_tiny_pickle_gets_a_short_walk():
    doubling = b"\x80\x02]q\0" + b"0](h\0h\0eq\0" * 99 + b"."
    with pytest.raises(TooLarge, match=r"limit of 2\d\d,\d\d\d values"):
        StateDict(parse_pickle(io.BytesIO(doubling)), len(doubling))


def test_a_recorded_error_holds_no_buffers():
    with pytest.raises(Damaged) as caught:
        compression.unbz2(b"not bzip2 at all", 99)
    Failures().record("path", caught.value)
    assert caught.value.__traceback__ is None
    assert caught.value.__cause__.__traceback__ is None
