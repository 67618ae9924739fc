"""Telling a file that holds only one rank's parts of tensors, as torch.distributed saves them."""

import re
from collections.abc import Mapping

from arrayfs.core.base.errors import Damaged, naming
from arrayfs.core.codecs.metadata import expect, expect_shape, parse_json

RANK_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_SHARDING = "DCP_SHARDING_INFO"
SHARDING_KEYS = (_SHARDING, "DCP_VERSION")


def box_starts(metadata: Mapping[str, str]) -> dict[str, tuple[int, ...]]:
    """Where each of a file's tensors starts in the whole tensor of that name."""
    with naming(_SHARDING):
        return {
            name: expect_shape(expect(entry, dict, "an entry").get("saved_offsets"), "an offset")
            for name, entry in parse_json(metadata.get(_SHARDING, "{}").encode()).items()
        }


def refuse_part(name: str, metadata: Mapping[str, str]) -> None:
    """Whole files have this metadata too. The first rank's differs from them only by its name."""
    if _SHARDING in metadata and (
        RANK_FILE.search(name) or any(map(any, box_starts(metadata).values()))
    ):
        raise Damaged(
            "it is one rank's shard of a torch.distributed checkpoint, and holds only parts of "
            "its tensors; enter the folder that holds the shard-*.safetensors of all ranks"
        )
