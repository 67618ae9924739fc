"""The table of formats, verbs and encodings."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.encodings.jsonl import JSONL_ENCODINGS
from arrayfs.core.encodings.nested_json import JSON
from arrayfs.core.encodings.npy import NPY
from arrayfs.core.encodings.nrrd import NRRD
from arrayfs.core.encodings.png import PNG
from arrayfs.core.encodings.raw import RAW
from arrayfs.core.encodings.table import CSV
from arrayfs.core.encodings.tar import TAR_ENCODINGS
from arrayfs.core.encodings.tiff import TIFF
from arrayfs.core.formats.descriptor import Format, Lazy
from arrayfs.core.model.content import Content, Encoding, Verb
from arrayfs.core.model.multiscale import SCALE
from arrayfs.core.namespace import plugins
from arrayfs.core.verify.arrays import ARRAY_VERIFIER, MEMBERS_VERIFIER
from arrayfs.core.verify.audit import Verifier
from arrayfs.core.verify.checkpoints import CHECKPOINT_VERIFIER
from arrayfs.core.verify.records import RECORDS_VERIFIER
from arrayfs.core.views.cast import CAST
from arrayfs.core.views.checkpoints import CAST_TENSORS, OMIT_TENSORS, SELECT_TENSORS
from arrayfs.core.views.decode import DECODE
from arrayfs.core.views.downsample import DOWNSAMPLE
from arrayfs.core.views.rearranging import BROADCAST, SHARD, TAKE, TRANSPOSE
from arrayfs.core.views.records import RECORD_VERBS
from arrayfs.core.views.slicing import BOX, SLICE
from arrayfs.core.views.window import WINDOW

if TYPE_CHECKING:
    from arrayfs.core.writing.writer import ArrayWriter

INFO = "info.json"
DEFAULT_WRITER = "zarr3"
MAPPED_SUFFIXES = (".safetensors", ".bt", ".pt", ".pth", ".gguf")  # Their loaders use mmap.
SHARD_FORMATS = ("bag", "bagz", "tfrecord")  # A folder of such files is entered as one dataset.

# In the order in which they are tried. Each package has its descriptor as `FORMAT`.
FORMATS = [
    "formats.zarr",
    "formats.precomputed",
    "formats.n5",
    "formats.granular",
    "datasets",
    "formats.partitioned",
    "formats.lfs",
    "formats.huggingface",
    "formats.tensorflow",
    "formats.pytorch",
    "formats.safetensors",
    "formats.bintensors",
    "formats.orbax",  # It guesses that any folder of arrays is a T5X checkpoint.
    "formats.numpy",
    "formats.bag",  # Its files have no magic number, so its guess comes late.
    "formats.zip",  # After bags, since a bag whose records are zips looks like one too.
    "formats.tfrecord",
]
VERBS: list[Verb[Any]] = [
    *(SLICE, BOX, TAKE, TRANSPOSE, BROADCAST, SHARD, CAST, DOWNSAMPLE, WINDOW, SCALE, DECODE),
    *(SELECT_TENSORS, OMIT_TENSORS, CAST_TENSORS),
    *RECORD_VERBS,
]
ENCODINGS: list[Encoding[Any]] = [
    *(NPY, RAW, TIFF, NRRD, PNG, CSV, JSON),
    *TAR_ENCODINGS,
    *JSONL_ENCODINGS,
]
VERIFIERS: list[Verifier[Any]] = [
    ARRAY_VERIFIER,
    CHECKPOINT_VERIFIER,
    RECORDS_VERIFIER,
    MEMBERS_VERIFIER,
]


@functools.cache
def built_in_formats() -> list[Format]:
    return [import_module(f"arrayfs.core.{package}").FORMAT for package in FORMATS]


def formats() -> Iterator[Format]:
    """Looking for plugins takes longer than a request, so the built-in formats come first."""
    yield from built_in_formats()
    yield from plugins.installed_formats()


def preload() -> None:
    """Import the built-in readers now, so that a server's first lookup need not wait for them."""
    for format in built_in_formats():
        for function in *vars(format).values(), *(each.encode for each in format.encodings):
            if isinstance(function, Lazy):
                function.load()


def folder_markers() -> list[str]:
    return [marker for format in formats() for marker in format.markers]


class _Writers(dict[str, "ArrayWriter"]):
    """Indexing it with a name that it lacks raises BadRequest, which says why."""

    def __missing__(self, name: str) -> "ArrayWriter":
        if cause := plugins.broken.get(("writer", name)) or plugins.broken.get(("format", name)):
            raise BadRequest(f"the format {name} cannot be written: {cause}")
        raise BadRequest(f"the format must be {', '.join(self)}, not {brief(name)}")


@functools.cache
def writers() -> dict[str, "ArrayWriter"]:
    """Messages list them in this order: the default, the other built-in ones, then plugins."""
    ours = sorted(built_in_formats(), key=lambda f: (DEFAULT_WRITER not in f.writers, f.name))
    found = _Writers((name, make()) for format in ours for name, make in format.writers.items())
    for format in plugins.installed_formats():
        for name in format.writers:
            if name not in found and (writer := plugins.load_writer(format, name)):
                found[name] = writer
    return found


def writer_by_suffix(name: str) -> "ArrayWriter":
    matching = (each for each in writers().values() if each.suffix and name.endswith(each.suffix))
    return next(matching, writers()[DEFAULT_WRITER])


def verifiers() -> list[Verifier[Any]]:
    """The first that applies to a content is used."""
    return [*(verifier for format in formats() for verifier in format.verifiers), *VERIFIERS]


@functools.cache
def verbs_for(kind: type[Content], with_plugins: bool = True) -> Mapping[str, Verb[Any]]:
    installed = plugins.installed_verbs() if with_plugins else []
    return _by_name(kind, [*VERBS, *kind.verbs, *installed])


@functools.cache
def encodings_for(kind: type[Content], with_plugins: bool = True) -> Mapping[str, Encoding[Any]]:
    known = formats() if with_plugins else built_in_formats()
    return _by_name(kind, [*ENCODINGS, *(each for format in known for each in format.encodings)])


def _by_name(kind: type, candidates: Sequence[Any]) -> Mapping[str, Any]:
    """The first of a name wins, so no plugin changes what a built-in name means."""
    found: dict[str, Any] = {}
    for each in candidates:
        if issubclass(kind, each.applies_to):
            found.setdefault(each.name, each)
    return found


def own_names(content: Content) -> set[str]:
    """The names in the folder of `content` that its members must make way for."""
    return {*encodings_for(type(content)), *([INFO] if content.kind else [])}
