"""A pickle as data. Nothing that it names is imported or called: a call is merely recorded."""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge

_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT NONE STRING BINSTRING "  # noqa: SIM905
    "SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE SHORT_BINUNICODE "
    "BINUNICODE BINUNICODE8".split()
)
# These count as several steps, since one byte of the pickle takes hundreds in memory.
_STEPS = {"EMPTY_DICT": 8, "EMPTY_LIST": 8, "EMPTY_SET": 8, "MARK": 4}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(slots=True, eq=False)
class Persistent:
    """A reference to something stored outside the pickle."""

    id: Any = field(repr=False)


@dataclass(slots=True, eq=False, repr=False)
class Object:
    """What calling `maker` would give. A plain list, set or dict has no maker.

    Keys are never hashed: a crafted one could take for ever, or overflow the stack.
    """

    maker: Any = None
    arguments: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    state: Any = None


def parse_pickle(stream: io.BytesIO, references: list[Persistent] | None = None) -> Any:
    """Numbers, text, bytes and tuples as themselves; all else as the classes above.

    It reads one pickle, and adds each `Persistent` to `references`.
    """
    machine, steps = _Machine(), 0
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            steps += _STEPS.get(opcode.name, 1)
            if steps > limits.PICKLE_STEPS:
                raise TooLarge(f"its pickle is over the limit of {limits.PICKLE_STEPS:,} steps")
            machine.step(opcode.name, argument)
            if references is not None and opcode.name == "BINPERSID":
                references.append(machine.stack[-1])
        return machine.stack.pop()
    except (IndexError, KeyError):
        raise Damaged("its pickle is damaged: it uses a value that is not there") from None
    except (ValueError, OverflowError, DeprecationWarning) as error:
        raise Damaged(f"its pickle is damaged or truncated: {str(error)[:120]}") from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _LITERALS:
            stack.append(argument)
        elif opcode in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            slot = len(self._memo) if argument is None else argument
            self._memo[slot & 0xFFFFFFFF] = stack[-1]
        elif opcode in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif opcode == "MARK":
            self._outer.append(stack)
            self.stack = []
        elif opcode in _TUPLES:
            stack.append(tuple(self._pop(_TUPLES[opcode])))
        elif not self._fill(opcode):
            value = self._make(opcode, argument)
            self.stack.append(value)

    def _fill(self, opcode: str) -> bool:
        """Run an opcode that makes nothing new; False for any other."""
        match opcode:
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._marked()
                self._top().items += items
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self._pop(2) if opcode == "SETITEM" else self._marked())
                self._top().pairs += pairs
            case "BUILD":
                (state,) = self._pop(1)
                self._top().state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case _:
                return opcode in ("PROTO", "FRAME", "STOP")
        return True

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "TUPLE":
                return tuple(self._marked())
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
                return Object()
            case "LIST" | "FROZENSET":
                return Object(items=self._marked())
            case "DICT":
                return Object(pairs=_pairs(self._marked()))
            case "DUP":
                return self.stack[-1]
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "GLOBAL":
                return Global(*argument.partition(" ")[::2])
            case "STACK_GLOBAL":
                module, name = self._pop(2)
                if isinstance(module, str) and isinstance(name, str):
                    return Global(module, name)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments, *keywords = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if isinstance(arguments, tuple):
                    return Object(maker, (*arguments, *keywords) if keywords else arguments)
            case _:
                raise Damaged(f"its pickle uses the opcode {opcode}, which is not supported")
        raise Damaged(f"its pickle is damaged: {opcode} is given the wrong kind of value")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items

    def _top(self) -> Object:
        if not isinstance(top := self.stack[-1], Object):
            raise Damaged("its pickle is damaged: it adds to something that holds nothing")
        return top


def _pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))
