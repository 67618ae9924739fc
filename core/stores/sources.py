"""From the URL of a source to its backend, which is imported only once it is needed."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.stores.backend import Backend
from arrayfs.core.stores.local import LocalBackend

_REMOTE = ("gs", "s3", "http", "https", "hf")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_LOGIN = re.compile(r"\w+://[^/@:]*:[^@]*@")
_HUB_URL = re.compile(
    r"(?P<repo>(?i:hf)://(?:(?P<kind>models|datasets|spaces)/)?(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/@]+|[^/@]+))?)(?P<rest>(?:@?/.*|@)?)",
    re.DOTALL | re.ASCII,
)


@dataclass(frozen=True)
class Access:
    """How to reach a source."""

    anonymous: bool = False
    endpoint: str | None = None
    credentials: str | None = None
    confined: bool = False
    """Whether symbolic links must stay inside a local source, because other users read it."""
    allow_links: tuple[str, ...] = ()
    """The places outside the source into which the links of a dataset are followed."""


def link_roots(given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    """The value for `allow_links`, from one folder or URL or several. Paths become absolute."""
    several = [given] if isinstance(given, str | os.PathLike) else given
    names = [os.fspath(place) for place in several]
    return tuple(name if scheme_of(name) else os.path.abspath(name) for name in names if name)


def scheme_of(source: str) -> str:
    """The scheme in lower case, or an empty string for a plain path."""
    return found[1].lower() if (found := _SCHEME.match(source)) else ""


def local_path(source: str) -> str | None:
    """The path that `source` names, if it is on this machine."""
    match scheme_of(source):
        case "":
            return source
        case "file":
            host, slash, path = source[len("file://") :].partition("/")
            if host not in ("", "localhost"):
                raise BadRequest("a local source is written file:///path, with three slashes")
            return unquote(slash + path)
    return None


def split_location(location: str) -> tuple[str, list[str]]:
    """A source and the names below it, cut before the first `@` name or else the last name."""
    path, query = local_path(location), ""
    is_web = scheme_of(location) in ("http", "https")
    if path is not None:
        root, path = "", os.path.abspath(path)
    elif scheme_of(location) == "hf":
        root, path = split_repository(location)
    else:
        scheme, _, rest = location.partition("://")
        if is_web:
            rest, mark, query = rest.partition("?")
            query = mark + query
        host, _, path = rest.partition("/")
        root = f"{scheme}://{host}"
    names = [name for name in path.split("/") if name]
    cut = next((at for at, name in enumerate(names) if name.endswith("@")), max(0, len(names) - 1))
    below = [unquote(name) for name in names[cut:]] if is_web else names[cut:]
    return f"{root}/{'/'.join(names[:cut])}{query}", below


def open_backend(source: str, access: Access) -> Backend:
    """Choose and set up the backend, without making a request yet."""
    backend = _open_backend(source, access)
    backend.access = access
    return backend


def _open_backend(source: str, access: Access) -> Backend:
    if (path := local_path(source)) is not None:
        return LocalBackend(path, access.confined)
    scheme = scheme_of(source)
    if scheme not in _REMOTE:
        known = ", ".join(f"{name}://" for name in [*_REMOTE, "file"])
        raise BadRequest(f"{scheme}:// is no known kind of source; use {known} or a path")
    if scheme not in ("http", "https") and _LOGIN.match(source):
        raise BadRequest(
            f"{scheme}:// takes no login, which all could see; name a credentials file"
        )
    if access.endpoint:
        _check_web_address(access.endpoint, "the endpoint")
    login = access.anonymous, access.credentials
    if scheme == "gs":
        from arrayfs.core.stores.gcs import GcsBackend

        return GcsBackend(*_bucket_and_root(source), access.endpoint, *login)
    if scheme == "s3":
        from arrayfs.core.stores.s3 import S3Backend

        return S3Backend(*_bucket_and_root(source), access.endpoint, *login)
    if scheme == "hf":
        from arrayfs.core.stores.hub import HubBackend

        if endpoint := access.endpoint or os.getenv("HF_ENDPOINT"):
            _check_web_address(endpoint, "HF_ENDPOINT")
        return HubBackend(_parse_hub_url(source), endpoint, *login)
    from arrayfs.core.stores.web import WebBackend

    _check_web_address(source, "a web source")
    return WebBackend(source)


def _check_web_address(url: str, role: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise BadRequest(f"{role} must look like http://host[:port] or https://host[:port]")


def _bucket_and_root(source: str) -> tuple[str, str]:
    bucket, _, root = source.partition("://")[2].partition("/")
    if not bucket:
        raise BadRequest(f"{source}: the bucket's name is missing")
    root = root.strip("/")
    return bucket, root and root + "/"


def split_repository(source: str) -> tuple[str, str]:
    """`hf://org/repo[@revision]`, and what follows it."""
    found = _parse_hub_url(source)
    return found["repo"], found["rest"]


def _parse_hub_url(source: str) -> re.Match[str]:
    if found := _HUB_URL.fullmatch(source):
        return found
    raise BadRequest(f"{source}: write hf://org/repo[@revision], or hf://datasets/org/repo")
