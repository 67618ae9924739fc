"""The source is a stack of layers, and each format keeps to its package."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from arrayfs.core.formats.descriptor import Lazy
from arrayfs.core.namespace import registry

ROOT = Path(__file__).parents[1]
CORE = """base native runtime numeric codecs stores io model views encodings verify writing formats
datasets namespace api"""
LAYERS = [*(f"core.{name}" for name in CORE.split()), "fusefs", "daemon"]
# Who may know of which format: the formats that are stored in it, and its own Python API.
BUILT_ON = {
    "core.formats.bag": {"lfs"},
    "core.formats.granular": {"bag"},
    "core.formats.huggingface": {"bintensors", "lfs", "pytorch", "safetensors"},
    "core.formats.numpy": {"zip"},
    "core.formats.orbax": {"zarr"},
    "core.formats.partitioned": {"zarr"},
    "core.formats.pytorch": {"zip"},
    "core.formats.tensorflow": {"lfs"},
    "core.formats.zip": {"zarr"},
    "core.formats.tfrecord": {"lfs"},
    "core.api.checkpoints": {"partitioned"},
    "core.api.records": {"bag", "granular"},
}
FORMATS = {name.removeprefix("formats.") for name in registry.FORMATS} - {"datasets"}

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for top in ("core", "fusefs", "daemon")
    for path in (ROOT / top).rglob("*.py")
}


def imported_by(tree):
    """Those in functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("arrayfs.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these checks"
            module = node.module.removeprefix("arrayfs.")
            for alias in node.names:
                yield inner if (inner := f"{module}.{alias.name}") in TREES else module


IMPORTS = {name: set(imported_by(tree)) for name, tree in TREES.items()}
EDGES = [(name, other) for name, others in IMPORTS.items() for other in others if other in TREES]


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def layer_of(module):
    return next(number for number, layer in enumerate(LAYERS) if within(module, layer))


def formats_known_to(module):
    own = {name for name in FORMATS if within(module, f"core.formats.{name}")}
    return own.union(*(names for user, names in BUILT_ON.items() if within(module, user)))


def test_core_is_nothing_but_its_layers():
    assert {name.split(".")[1] for name in TREES if name.startswith("core.")} == set(CORE.split())


def test_no_layer_imports_a_later_one():
    assert len(EDGES) > 1000
    assert not [(name, other) for name, other in EDGES if layer_of(other) > layer_of(name)]
    assert not [name for name in TREES if within(name, "core") and "pyfuse3" in IMPORTS[name]]
    assert not [name for name in TREES if within(name, "core") and "arrayfs" in IMPORTS[name]]


@pytest.mark.parametrize("depth", [3, None], ids=["packages", "modules"])
def test_there_is_no_circle(depth):
    order = graphlib.TopologicalSorter()
    for edge in EDGES:
        name, other = (".".join(each.split(".")[:depth]) for each in edge)
        if name != other and (depth is None or within(name, "core")):
            order.add(name, other)
    order.prepare()


def test_a_format_is_imported_only_by_what_is_built_on_it():
    assert not [
        (name, other)
        for name, other in EDGES
        if any(within(other, f"core.formats.{each}") for each in FORMATS - formats_known_to(name))
    ]


def words_in_code(tree):
    """Of names and strings, but not of docstrings."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        for field in "id", "attr", "name", "arg", "value":
            if isinstance(text := getattr(node, field, None), str) and id(node) not in docstrings:
                yield text.lower()


@pytest.mark.parametrize(
    "format", sorted(FORMATS - {"bag", "huggingface", "numpy", "partitioned", "zip"})
)
def test_no_code_names_a_format_outside_its_package(format):
    """The formats that are left out have names that mean other things too."""
    allowed = ("core.formats", "core.namespace.registry", "daemon.cli", "daemon.commands.demo")
    pattern = re.compile(f"(?<![a-z]){format}")
    assert not [
        (name, word)
        for name, tree in TREES.items()
        if format not in formats_known_to(name) and not any(within(name, each) for each in allowed)
        for word in words_in_code(tree)
        if pattern.search(word)
    ]


def test_every_descriptor_names_code_in_its_own_package():
    for package, format in zip(registry.FORMATS, registry.built_in_formats(), strict=True):
        fields = [*vars(format).values(), *(each.encode for each in format.encodings)]
        lazy = [each for each in fields if isinstance(each, Lazy)]
        assert {each.package for each in lazy} == {f"arrayfs.core.{package}"}
        assert all(each.load() for each in lazy)
