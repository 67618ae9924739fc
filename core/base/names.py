"""Which names can be part of a path, and how the others are written."""

import hashlib
import re
from collections.abc import Container
from urllib.parse import unquote

from arrayfs.core.base.limits import NAME_BYTES

_NEEDS_ESCAPE = re.compile(r"[=/\x00-\x1f\x7f]|%(?=[0-9A-Fa-f]{2})|[\ud800-\udfff]")
_SHORTENED = re.compile(r".*%~[0-9a-f]{16}", re.DOTALL)
_EMPTY = "%FF"  # No text is written so in UTF-8.


def lies_in(key: str, folder: str) -> bool:
    """Whether `key` is `folder` or below it. The root is the empty name."""
    return not folder or key == folder or key.startswith(folder + "/")


def is_usable(name: str) -> bool:
    """Whether `name` can be one component of a path."""
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        return False
    try:
        return len(name.encode(errors="surrogateescape")) <= NAME_BYTES
    except UnicodeEncodeError:
        return False


def escape(name: str, reserved: Container[str]) -> str:
    """A member's name as a path component that is no view and none of the `reserved` names."""
    if not name:
        return _EMPTY
    escaped = _NEEDS_ESCAPE.sub(lambda found: _percent(found[0]), name)
    if escaped in (".", "..") or escaped in reserved:
        escaped = _percent(escaped[0]) + escaped[1:]
    encoded = escaped.encode()
    if len(encoded) <= NAME_BYTES and not _SHORTENED.fullmatch(escaped):
        return escaped
    digest = hashlib.sha256(encoded).hexdigest()[:16]
    return f"{encoded[: NAME_BYTES - 18].decode(errors='ignore')}%~{digest}"


def unescape(component: str) -> str | None:
    """The name that `component` may stand for; None if it was shortened, so one must search."""
    if _SHORTENED.fullmatch(component):
        return None
    try:
        return "" if component == _EMPTY else unquote(component, errors="surrogatepass")
    except UnicodeDecodeError:
        return component


def _percent(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))
