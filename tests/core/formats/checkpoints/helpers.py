import json
from pathlib import Path

import safetensors

from arrayfs.core.namespace import registry
from arrayfs.core.verify.audit import Audit

FIXTURES = Path(__file__).with_name("fixtures")


def tensors_of(data):
    """By the real library: a dtype code, a shape and bytes for each name."""
    return dict(safetensors.deserialize(data))


def handmade(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def torch_pickle(views):
    """Vectors in the float32 storage "0", each as (storage's size, offset, size).

    The dict is pickled as Python 2 did an OrderedDict.
    """
    items = "".join(
        f"(V{name}\nctorch._utils\n_rebuild_tensor\n((Vstorage\nctorch\nFloatStorage\nV0\nVcpu\n"
        f"I{stored}\ntQI{offset}\n(I{size}\nt(I1\nttRl"
        for name, (stored, offset, size) in views.items()
    )
    return f"ccollections\nOrderedDict\n(({items}ltR.".encode()


def objects_in(folder):
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


async def audit(paths, path):
    found = Audit(registry.verifiers())
    found.whole = await found.verify((await paths.node(path)).content)
    return found
