"""Every format, verb and encoding. A new one is a module, and a line here."""

import functools
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from arrayfs.core.base import limits
from arrayfs.core.datasets.reading import VERSION, VERSIONED_DATASET
from arrayfs.core.encodings.jsonl import JSONL_ENCODINGS
from arrayfs.core.encodings.npy import NPY
from arrayfs.core.encodings.nrrd import NRRD
from arrayfs.core.encodings.png import PNG
from arrayfs.core.encodings.raw import RAW
from arrayfs.core.encodings.table import CSV
from arrayfs.core.encodings.tar import TAR_ENCODINGS
from arrayfs.core.encodings.tiff import TIFF
from arrayfs.core.formats.bag.dataset import LONE_BAG
from arrayfs.core.formats.common.flat_encoding import ARRAY_SAFETENSORS, BINTENSORS, SAFETENSORS
from arrayfs.core.formats.granular.dataset import GRANULAR
from arrayfs.core.formats.huggingface.recognise import (
    CHECKPOINT_FILE,
    CHECKPOINT_FOLDER,
    NAMED_CHECKPOINT_FILE,
)
from arrayfs.core.formats.n5.container import N5
from arrayfs.core.formats.numpy.files import NAMED_NUMPY_FILE, NUMPY_FILE
from arrayfs.core.formats.partitioned.checkpoint import PARTITIONED_CHECKPOINT
from arrayfs.core.formats.precomputed.volume import PRECOMPUTED
from arrayfs.core.formats.tfrecord.dataset import TFRECORD
from arrayfs.core.formats.tfrecord.shard_files import SHARD_FILES
from arrayfs.core.formats.zarr.encoding import ZARR_ARRAY, ZARR_DATASET
from arrayfs.core.formats.zarr.hierarchy import ZARR
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.content import (
    Content,
    Encoding,
    FileFormat,
    FolderFormat,
    Verb,
    first_recognised,
)
from arrayfs.core.model.multiscale import SCALE
from arrayfs.core.namespace import plugins
from arrayfs.core.namespace.saved_views import SAVED_VIEW
from arrayfs.core.verify.arrays import ARRAY_VERIFIER, MEMBERS_VERIFIER
from arrayfs.core.verify.audit import Verifier
from arrayfs.core.verify.checkpoints import CHECKPOINT_VERIFIER
from arrayfs.core.verify.records import RECORDS_VERIFIER
from arrayfs.core.views.cast import CAST
from arrayfs.core.views.checkpoints import CAST_TENSORS, OMIT_TENSORS, SELECT_TENSORS
from arrayfs.core.views.downsample import DOWNSAMPLE
from arrayfs.core.views.rearranging import BROADCAST, SHARD, TAKE, TRANSPOSE
from arrayfs.core.views.records import RECORD_VERBS
from arrayfs.core.views.slicing import BOX, SLICE
from arrayfs.core.views.window import WINDOW

INFO = "info.json"

# Formats are tried in order.
FOLDER_FORMATS: list[FolderFormat] = [
    ZARR,
    PRECOMPUTED,
    N5,
    GRANULAR,
    VERSIONED_DATASET,
    PARTITIONED_CHECKPOINT,
    CHECKPOINT_FOLDER,  # Late: it takes any folder of arrays for a T5X checkpoint.
    SHARD_FILES,  # Last: any folder may hold such files.
]
FILE_FORMATS: list[FileFormat] = [
    SAVED_VIEW,
    CHECKPOINT_FILE,
    NUMPY_FILE,
    TFRECORD,
    NAMED_CHECKPOINT_FILE,  # Late: content counts before names.
    NAMED_NUMPY_FILE,
    LONE_BAG,  # Last: it has no magic number.
]
VERBS: list[Verb[Any]] = [
    SLICE,
    BOX,
    TAKE,
    TRANSPOSE,
    BROADCAST,
    SHARD,
    CAST,
    DOWNSAMPLE,
    WINDOW,
    SCALE,
    SELECT_TENSORS,
    OMIT_TENSORS,
    CAST_TENSORS,
    *RECORD_VERBS,
    VERSION,
]
ENCODINGS: list[Encoding[Any]] = [
    NPY,
    RAW,
    TIFF,
    NRRD,
    PNG,
    CSV,
    ZARR_ARRAY,
    ZARR_DATASET,
    ARRAY_SAFETENSORS,
    SAFETENSORS,
    BINTENSORS,
    *TAR_ENCODINGS,
    *JSONL_ENCODINGS,
]
# The first that applies is used.
VERIFIERS: list[Verifier[Any]] = [
    ARRAY_VERIFIER,
    CHECKPOINT_VERIFIER,
    RECORDS_VERIFIER,
    MEMBERS_VERIFIER,
]


def folder_markers() -> list[str]:
    return [marker for format in FOLDER_FORMATS for marker in format.markers]


def anticipate(parent: Folder, name: str) -> None:
    """Start now what opening `name` is likely to ask for, one request after another."""
    for format in FOLDER_FORMATS:
        if parent.is_remote and posixpath.splitext(name)[1] == format.suffix:
            folder, marker = parent.child(name), format.markers[0]
            parent.engine.start_background(functools.partial(folder.has, marker))
            parent.engine.start_background(
                functools.partial(folder.read, marker, limit=limits.METADATA_BYTES)
            )


async def open_folder(folder: Folder) -> Content | None:
    """What `folder` holds; None if it is of no known format."""
    return await first_recognised(FOLDER_FORMATS, lambda format: format.open(folder))


async def open_file(folder: Folder, name: str, file: File) -> Content | None:
    """What `file`, which is `name` in `folder`, holds; None if it is of no known format."""
    for format in FILE_FORMATS:
        if content := await format.open(folder, name, file):
            return content
    return None


def verbs_for(content: Content) -> Mapping[str, Verb[Any]]:
    """The first of a name wins, so no plugin changes what a built-in verb means."""
    return _by_name(type(content), _verbs)


def find_verb(content: Content, name: str) -> Verb[Any] | None:
    """Looking for plugins takes longer than a request, so a built-in verb does not wait for it."""
    return _by_name(type(content), VERBS.copy).get(name) or verbs_for(content).get(name)


def encodings_for(content: Content) -> Mapping[str, Encoding[Any]]:
    return _by_name(type(content), ENCODINGS.copy)


def _verbs() -> list[Verb[Any]]:
    return [*VERBS, *plugins.installed_verbs()]


@functools.cache
def _by_name(kind: type, candidates: Callable[[], Sequence[Any]]) -> Mapping[str, Any]:
    found: dict[str, Any] = {}
    for each in candidates():
        if issubclass(kind, each.applies_to):
            found.setdefault(each.name, each)
    return found


def own_names(content: Content) -> set[str]:
    """The names in the folder of `content` that its members must make way for."""
    return {*encodings_for(content), *([INFO] if content.kind else [])}
