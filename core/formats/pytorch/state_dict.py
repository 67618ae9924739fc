"""Finding the tensors in a parsed PyTorch pickle, and naming them by where they lie."""

from collections.abc import Iterator
from typing import Any

from arrayfs.core.base import limits
from arrayfs.core.base.errors import TooLarge
from arrayfs.core.formats.pytorch.pickles import Global, Object
from arrayfs.core.model.tensor import check_count

_LONE_NAME = "tensor"
_DEEPEST = 200
_LEAST_STEPS = 200_000
_METADATA_ENTRIES = 1000
_METADATA_TEXT = 4096
# Where a pickled module keeps what `state_dict` shows without these names.
_MODULE_SLOTS = ("_parameters", "_buffers", "_modules")


class StateDict:
    def __init__(self, root: Any, pickle_size: int) -> None:
        self.tensors: dict[str, Object] = {}
        """Each is a call that would rebuild a tensor."""
        self.values: dict[str, Any] = {}
        """The first numbers and texts among them, such as the epoch."""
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
        if not isinstance(node, Object | tuple):
            if plain and path and len(self.values) < _METADATA_ENTRIES and _is_brief(node):
                self.values[self._join(path)] = node
        elif isinstance(node, Object) and (call := _tensor_call(node)):
            self._add(self._join(path) if path else _LONE_NAME, call)
        elif id(node) not in self._ancestors:
            self._ancestors.add(id(node))
            for key, child, keyed in _children(node):
                self._visit(child, path if key is None else (*path, key), plain and keyed)
            self._ancestors.remove(id(node))

    def _join(self, path: tuple[str, ...]) -> str:
        self._name_bytes -= sum(map(len, path)) + len(path)
        if self._name_bytes < 0:
            raise TooLarge("the names of its tensors are over the limit of 100 MB")
        return ".".join(path)

    def _add(self, name: str, call: Object) -> None:
        check_count(len(self.tensors) + 1)
        unique = name
        while unique in self.tensors:  # As for {"a.b": x, "a": {"b": y}}.
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}~{self._repeats[name]}"
        self.tensors[unique] = call


def _children(node: Object | tuple[Any, ...]) -> Iterator[tuple[str | None, Any, bool]]:
    """Each child's part of the name, the child, and whether it is the value of a dict."""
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
    for values in (node.items, arguments):
        yield from ((str(at), item, False) for at, item in enumerate(values))
    if node.state is not None:
        yield None, node.state, False


def _is_brief(value: Any) -> bool:
    if isinstance(value, int):
        return value.bit_length() <= 64
    return len(value) <= _METADATA_TEXT if isinstance(value, str) else isinstance(value, float)


def _tensor_call(node: Object) -> Object | None:
    """The call that makes the tensor itself, inside any parameter or subclass."""
    for _ in range(_DEEPEST):
        match node.maker, node.arguments:
            case Global("torch._tensor", "_rebuild_from_type" | "_rebuild_from_type_v2"), (
                maker,
                _,
                tuple(arguments),
                *_,
            ):
                node = Object(maker, arguments)
            case Global("torch._utils", name), (Object() as inner, *_) if name.startswith(
                "_rebuild_parameter"
            ):
                node = inner
            case Global("torch.nn.parameter", "Parameter"), (Object() as inner, *_):
                node = inner
            case Global("torch._utils", name), _ if name.startswith("_rebuild_"):
                return node
            case _:
                return None
    return None
