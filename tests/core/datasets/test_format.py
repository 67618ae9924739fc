"""What is written today, read by the description of the format and none of our code."""

import hashlib
import json

import msgpack
from numcodecs import zstd

from tests.core.datasets.support import commit, picture


def test_the_described_format_is_the_written_one(tmp_path):
    rows = {n - 5: {"n": n, "image": picture(n % 3)} for n in range(150)} | {"é": {"n": None}}
    commit(tmp_path, rows)

    def checked(name, digest, offset=0, size=None):
        data = (tmp_path / name).read_bytes()[offset:][:size]
        assert hashlib.sha256(data).digest() == digest
        return data

    def entries(shelf, first, count, height, volume, offset, size, digest):
        data = checked(f"{shelf}/{volume.hex()}.bag", digest, offset, size)
        page = msgpack.unpackb(zstd.decompress(data))
        below = [each for ref in page for each in entries(shelf, *ref)] if height else None
        found = below or list(zip(*page, strict=True))
        assert (found[0][0], len(found)) == (first, count)
        return found

    def tree(shelf, root):
        fields = map(root.get, ("first", "entries", "height", "volume", "offset", "size", "digest"))
        return entries(shelf, *(bytes.fromhex(f) if isinstance(f, str) else f for f in fields))

    catalogue = json.loads((tmp_path / "arrayfs-dataset.json").read_text())
    identity = catalogue["versions"][-1]["id"]
    manifest = json.loads(checked(f"manifests/{identity}.json", bytes.fromhex(identity)))
    index = dict(tree("index", catalogue["index"]))

    def stored(code, content):
        kind, role, size, digest, volume, offset = msgpack.unpackb(content)
        assert (code, kind, role, msgpack.unpackb(index[digest])) == (1, "jpg", 1, [volume, offset])
        return checked(f"volumes/{volume.hex()}.bag", digest, offset, size)

    found = {
        key[1:].decode() if key[0] else int.from_bytes(key) - 2**63: msgpack.unpackb(
            row, ext_hook=stored
        )
        for key, row in tree("table", manifest["table"])
    }
    assert manifest["table"]["height"] == 1
    assert found == {
        key: {name: getattr(value, "data", value) for name, value in row.items()}
        for key, row in rows.items()
    }
