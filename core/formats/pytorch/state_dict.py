"""Finding the tensors in a parsed PyTorch pickle, and naming them by where they lie."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from arrayfs.core.base import limits
from arrayfs.core.base.errors import TooLarge
from arrayfs.core.formats.pytorch.numpy_values import elements_of, is_numpy
from arrayfs.core.formats.pytorch.pickles import Global, Object, Persistent
from arrayfs.core.model.tensor import check_count

_LONE_NAME = "tensor"
_DEEPEST = 200
_LEAST_STEPS = 200_000
_METADATA_ENTRIES = 1000
_METADATA_TEXT = 4096
# Where a pickled module keeps what `state_dict` shows without these names.
_MODULE_SLOTS = ("_parameters", "_buffers", "_modules")

_Child: TypeAlias = tuple[str | None, Any, bool]
"""A child's part of the name, the child, and whether it is the value of a dict."""


class Opaque(NamedTuple):
    """Values that are no array, and too many for the metadata."""

    kind: str
    length: int


Leaf: TypeAlias = Object | Persistent | Opaque
"""A call that would rebuild a tensor or a NumPy array, a bare storage, or other values."""


class StateDict:
    def __init__(self, root: Any, pickle_size: int) -> None:
        self.tensors: dict[str, Leaf] = {}
        self.values: dict[str, Any] = {}
        """The first numbers, texts and short lists of numbers, such as the epoch."""
        self._repeats: dict[str, int] = {}
        self._ancestors: set[int] = set()
        # Shared values are visited once for each name, which a tiny pickle can make endless.
        self._steps = self._most = min(limits.PICKLE_STEPS, _LEAST_STEPS + 20 * pickle_size)
        self._name_bytes = limits.TENSOR_HEADER_BYTES
        self._visit(root, (), plain=True)

    def _visit(self, node: Any, path: tuple[str, ...], plain: bool) -> None:
        """`plain` says that only dicts lead here."""
        self._steps -= 1
        if self._steps < 0 or len(self._ancestors) > _DEEPEST:
            raise TooLarge(
                f"its pickle is over the limit of {self._most:,} values, or is nested "
                f"more than {_DEEPEST} deep"
            )
        if isinstance(node, Persistent):
            self._add(path, node)
        elif (length := _bytes_length(node)) is not None:
            self._add(path, Opaque("bytes", length))
        elif not isinstance(node, Object | tuple):
            if plain and _is_brief(node):
                self._note(path, node)
        elif id(node) not in self._ancestors:
            self._ancestors.add(id(node))
            for key, child, keyed in self._enter(node, path, plain):
                self._visit(child, path if key is None else (*path, key), plain and keyed)
            self._ancestors.remove(id(node))

    def _enter(
        self, node: Object | tuple[Any, ...], path: tuple[str, ...], plain: bool
    ) -> Iterable[_Child]:
        """Record the values that `node` itself holds, and give what is left to visit."""
        if isinstance(node, Object) and is_numpy(node):
            self._add(path, node)
            return [(None, elements_of(node), False)]
        if isinstance(node, Object) and (found := _tensor_call(node)):
            self._add(path, found[0])
            return [(None, attributes, False) for attributes in found[1]]
        items = node if isinstance(node, tuple) else node.items
        if items and all(isinstance(item, int | float) and _is_brief(item) for item in items):
            if len(items) > _METADATA_ENTRIES:
                self._add(path, Opaque("list", len(items)))
            elif plain:
                self._note(path, list(items))
        return _children(node)

    def _note(self, path: tuple[str, ...], value: Any) -> None:
        if path and len(self.values) < _METADATA_ENTRIES:
            self.values[self._join(path)] = value

    def _join(self, path: tuple[str, ...]) -> str:
        self._name_bytes -= sum(map(len, path)) + len(path)
        if self._name_bytes < 0:
            raise TooLarge("the names of its tensors are over the limit of 100 MB")
        return ".".join(path)

    def _add(self, path: tuple[str, ...], leaf: Leaf) -> None:
        check_count(len(self.tensors) + 1)
        unique = name = self._join(path) if path else _LONE_NAME
        while unique in self.tensors:  # As for {"a.b": x, "a": {"b": y}}.
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}~{self._repeats[name]}"
        self.tensors[unique] = leaf


def _children(node: Object | tuple[Any, ...]) -> Iterator[_Child]:
    if isinstance(node, tuple):
        yield from ((str(at), item, False) for at, item in enumerate(node))
        return
    pairs, arguments = node.pairs, node.arguments
    match node.maker, arguments:
        # Python 2 pickles an OrderedDict as a call with a list of its keys and values.
        case Global("collections", "OrderedDict"), (Object(items=items),) if all(
            isinstance(item, Object) and len(item.items) == 2 for item in items
        ):
            pairs, arguments = [*(tuple(item.items) for item in items), *pairs], ()
    for at, (key, value) in enumerate(pairs):
        name = key if isinstance(key, str) else str(key) if _is_brief(key) else str(at)
        yield (None if name in _MODULE_SLOTS and isinstance(value, Object) else name), value, True
        if isinstance(key, Object):  # A pickled optimizer has its parameters as keys.
            yield f"{name}.key", key, False
    for values in (node.items, arguments):
        yield from ((str(at), item, False) for at, item in enumerate(values))
    if node.state is not None:
        yield None, node.state, False


def _is_brief(value: Any) -> bool:
    if isinstance(value, int):
        return value.bit_length() <= 64
    return len(value) <= _METADATA_TEXT if isinstance(value, str) else isinstance(value, float)


def _bytes_length(node: Any) -> int | None:
    """None if `node` is no run of bytes, or an empty one."""
    match node:
        case bytes() | bytearray():
            return len(node) or None
        case Object(Global("_codecs", "encode"), (str(text), *_)):  # Bytes in protocol 2.
            return len(text) or None
        case Object(Global("__builtin__" | "builtins", "bytearray"), (Object() as inner,)) if (
            inner.maker == Global("_codecs", "encode")
        ):
            return _bytes_length(inner)
    return None


def _tensor_call(node: Object) -> tuple[Object, list[Any]] | None:
    """The call that makes the tensor itself, inside any parameter or subclass.

    With it come the attributes that those were given, where a subclass may keep all its values.
    """
    attributes = []
    for _ in range(_DEEPEST):
        attributes.append(node.state)
        match node.maker, node.arguments:
            case Global("torch._tensor", "_rebuild_from_type" | "_rebuild_from_type_v2"), (
                maker,
                _,
                tuple(arguments),
                *state,
            ):
                node = Object(maker, arguments)
                attributes += state
            case Global("torch._utils", name), (Object() as inner, *rest) if name.startswith(
                "_rebuild_parameter"
            ):
                node = inner
                attributes += rest[2:]
            case Global("torch.nn.parameter", "Parameter"), (Object() as inner, *_):
                node = inner
            case Global("torch._utils", name), _ if name.startswith("_rebuild_"):
                return node, [each for each in attributes if each is not None]
            case Global("torch.nested._internal.nested_tensor", "_rebuild_njt"), parts:
                return node, list(parts)
            case _:
                return None
    return None
