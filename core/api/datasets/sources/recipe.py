"""dataset.yaml: the flags of a build, written down.

The file is parsed but never constructed. Each key says what its value is, so `007`, `no` and `1.10`
are text wherever text is wanted.
"""

import difflib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, get_args

import yaml

from arrayfs.core.api.datasets.sources.files import open_local
from arrayfs.core.api.datasets.sources.handler import is_handler
from arrayfs.core.api.datasets.sources.source import CHECKS, Options, Warn
from arrayfs.core.api.datasets.sources.text import plain_text
from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.base.limits import MiB
from arrayfs.core.datasets.changeset import Mode
from arrayfs.core.stores.sources import scheme_of

_FORMAT = 1
_STARWHALE_NAMES = {"handler": "from", "desc": "message"}
_BOOLEANS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(
    ["false", "no", "off"], False
)
_SPACING = re.compile(r"^[ \xa0]*(-|[\w-]+:)?[ \xa0]*", re.MULTILINE)
_NOTHING = ("", "~", "null")


class _RecipeError(Exception):
    def __init__(self, node: yaml.Node, cause: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {cause}")


def read_recipe(path: str, warn: Warn) -> dict[str, Any]:
    """What the file sets, under the names of the flags. Paths in it are relative to it."""
    with open_local(os.path.abspath(path)) as file:
        if len(data := file.read(MiB + 1)) > MiB:
            raise BadRequest(f"{path}: over 1 MiB, so it is no dataset.yaml")
    # Text copied from a web page may have no-break spaces, which YAML takes for letters.
    text = _SPACING.sub(lambda m: m[0].replace("\xa0", " "), plain_text(data, path, None, warn))
    try:
        found = _settings(yaml.compose(text, yaml.BaseLoader), lambda note: warn(f"{path}: {note}"))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise BadRequest(f"{path}, line {line}: not valid YAML: {cause}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadRequest(f"{path}, line {line}: not valid YAML: {error.reason}") from error
    except RecursionError:
        raise BadRequest(f"{path}: it is nested too deeply") from None
    except _RecipeError as error:
        raise BadRequest(f"{path}, {error}") from None
    for key in found.keys() & {"name", "from"}:
        if not scheme_of(found[key]) and not (key == "from" and is_handler(found[key])):
            found[key] = os.path.join(os.path.dirname(path), os.path.expanduser(found[key]))
    return found


def _settings(root: yaml.Node | None, warn: Warn) -> dict[str, Any]:
    pairs = list(_pairs(root, "the file")) if root else []
    for key, _, node in pairs:  # First, since a later format may have keys that we do not know.
        if key == "version" and not re.fullmatch(rf"{_FORMAT}(\.[0-9]+)?", _text(node, key)):
            raise _RecipeError(
                node,
                f"version {brief(node.value)} of dataset.yaml is not known to this arrayfs, which "
                f"reads version {_FORMAT}; to name a version of the dataset, use tags",
            )
    found: dict[str, Any] = {}
    for written, key_node, node in pairs:
        key = _STARWHALE_NAMES.get(written, written.replace("-", "_"))
        if key == "attr":
            warn("attr is ignored, since volumes need no tuning")
        elif key == "version":
            continue
        elif key not in _KEYS:
            close = difflib.get_close_matches(key.lower(), _KEYS, 1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(_KEYS)}"
            raise _RecipeError(key_node, f"unknown key {brief(written)}; {advice}")
        elif key in found:
            raise _RecipeError(key_node, f"{written} sets {key} a second time")
        elif not (isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NOTHING):
            value = _KEYS[key](node, written)
            try:
                found[key] = CHECKS[key](value) if key in CHECKS else value
            except BadRequest as error:
                raise _RecipeError(node, f"{written}: {error}") from None
    switches = {mode: found.pop(mode) for mode in get_args(Mode) if mode in found}
    if len(modes := [mode for mode, is_on in switches.items() if is_on]) > 1:
        node = next(key_node for key, key_node, _ in pairs if key == modes[1])
        raise _RecipeError(node, f"{modes[0]} and {modes[1]} exclude each other")
    if modes or "overwrite" in switches:
        found["mode"] = modes[0] if modes else "patch"  # `overwrite: false` asks for a patch.
    return found


def _pairs(node: yaml.Node, what: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _RecipeError(node, f"{what} must hold `key: value` lines, not {_shown(node)}")
    seen = set()
    for key_node, value_node in node.value:
        if (key := _text(key_node, "a key")) in seen:
            raise _RecipeError(key_node, f"{brief(key)} is given twice")
        seen.add(key)
        yield key, key_node, value_node


def _shown(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return brief(node.value, 40)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"


def _text(node: yaml.Node, key: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _RecipeError(node, f"{key} must be text, not {_shown(node)}")
    if not node.tag.endswith(":str"):
        raise _RecipeError(node, f"{key} starts with a YAML tag; put it in quotes")
    return str(node.value)


def _texts(node: yaml.Node, key: str) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [_text(item, f"each of {key}") for item in node.value]
    return [_text(node, key)]


def _boolean(node: yaml.Node, key: str) -> bool:
    if not isinstance(node, yaml.ScalarNode) or node.value.lower() not in _BOOLEANS:
        raise _RecipeError(node, f"{key} must be true or false, not {_shown(node)}")
    return _BOOLEANS[node.value.lower()]


def _number(node: yaml.Node, key: str) -> int:
    if not isinstance(node, yaml.ScalarNode) or not re.fullmatch("0*[1-9][0-9]{0,5}", node.value):
        raise _RecipeError(node, f"{key} must be a whole number from 1, not {_shown(node)}")
    return int(node.value)


def _types(node: yaml.Node, key: str) -> dict[str, str]:
    return {column: _text(kind, f"the type of {column}") for column, _, kind in _pairs(node, key)}


_KEYS: dict[str, Callable[[yaml.Node, str], Any]] = {
    "name": _text,
    "from": _text,
    "message": _text,
    "tags": _texts,
    **dict.fromkeys(get_args(Mode), _boolean),
    **dict.fromkeys(vars(Options()), _text),
}
_KEYS |= dict.fromkeys(["link", "labels", "quotes", "header"], _boolean)
_KEYS |= {"types": _types, "header_line": _number}
