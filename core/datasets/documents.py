"""The two JSON documents of a dataset: its catalogue, which changes, and immutable manifests."""

import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, NotFound, brief
from arrayfs.core.codecs.metadata import dump_json, expect, parse_json
from arrayfs.core.datasets.btree import Ref
from arrayfs.core.runtime.buffers import Bytes

FORMAT_VERSION = 1
CATALOGUE = "arrayfs-dataset.json"
MANIFESTS = "manifests"
LATEST = "latest"
SHORT_ID = 12

_ID = re.compile("[0-9a-f]{64}")
_ID_PREFIX = re.compile("[0-9a-f]{6,64}")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}")
_RESERVED = re.compile(rf"v[0-9]+|{LATEST}|info\.json|[0-9a-f]{{{SHORT_ID},}}")
_HEX_FIELDS = ("first", "volume", "digest")


def manifest_name(identity: str) -> str:
    return f"{MANIFESTS}/{identity}.json"


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def check_tag(tag: str) -> None:
    if not isinstance(tag, str) or not _TAG.fullmatch(tag):
        raise BadRequest(
            f"the tag {brief(tag)} must be 1 to 80 letters, digits, '_', '-' and '.', and cannot "
            "begin with the last two"
        )
    if _RESERVED.fullmatch(tag):
        raise BadRequest(f"{tag} cannot be a tag: such names are given to versions automatically")


def _parse(data: Bytes, format: str) -> dict[str, Any]:
    document = parse_json(data)
    if document.get("format") != format:
        raise Damaged(f"its format must be {format!r}, not {brief(document.get('format'))}")
    if (version := expect(document.get("format_version"), int, "format_version")) != FORMAT_VERSION:
        raise Damaged(
            f"it has format version {version}, and this arrayfs reads version {FORMAT_VERSION}; "
            "a newer arrayfs is needed"
        )
    return document


def _dump(format: str, fields: dict[str, Any]) -> bytes:
    return dump_json({"format": format, "format_version": FORMAT_VERSION} | fields)


def _ref_to_json(ref: Ref | None) -> dict[str, Any] | None:
    fields = ref._asdict() if ref else None
    return fields and fields | {name: fields[name].hex() for name in _HEX_FIELDS}


def _ref_from_json(fields: Any) -> Ref | None:
    if fields is None:
        return None
    try:
        fields = fields | {name: bytes.fromhex(fields[name]) for name in _HEX_FIELDS}
        return Ref.checked([fields[name] for name in Ref._fields])
    except (TypeError, KeyError, ValueError) as error:
        raise Damaged(f"the reference to a page is malformed: {brief(fields, 200)}") from error


@dataclass
class VersionEntry:
    """The catalogue's entry for one version."""

    number: int
    id: str
    tags: list[str] = field(default_factory=list)
    removed: str | None = None
    """When it was removed. It can be recovered until `gc` forgets it."""

    @property
    def name(self) -> str:
        return f"v{self.number}"

    @classmethod
    def parse(cls, fields: object) -> Self:
        fields = expect(fields, dict, "each version")
        if not _ID.fullmatch(identity := expect(fields.get("id"), str, "a version's id")):
            raise Damaged(f"{brief(identity)} is no id of a version")
        tags = [expect(tag, str, "a tag") for tag in expect(fields.get("tags"), list, "tags")]
        if (removed := fields.get("removed")) is not None:
            expect(removed, str, "removed")
        return cls(expect(fields.get("number"), int, "a version's number"), identity, tags, removed)


@dataclass
class Catalogue:
    versions: list[VersionEntry] = field(default_factory=list)
    """Oldest first."""
    next_number: int = 0
    collections: int = 0
    """Counts the runs of `gc`. If it grows during a write, `gc` took that writer for dead."""
    index: Ref | None = None

    @classmethod
    def parse(cls, data: Bytes) -> Self:
        document = _parse(data, "arrayfs-dataset")
        return cls(
            list(map(VersionEntry.parse, expect(document.get("versions"), list, "versions"))),
            expect(document.get("next_number"), int, "next_number"),
            expect(document.get("collections"), int, "collections"),
            _ref_from_json(document.get("index")),
        )

    def dump(self) -> bytes:
        fields = {"versions": list(map(vars, self.versions)), "index": _ref_to_json(self.index)}
        return _dump("arrayfs-dataset", vars(self) | fields)

    @property
    def live(self) -> list[VersionEntry]:
        return [version for version in self.versions if not version.removed]

    @property
    def latest(self) -> VersionEntry | None:
        return next((version for version in reversed(self.versions) if not version.removed), None)

    def with_id(self, identity: str) -> VersionEntry | None:
        return next((version for version in self.versions if version.id == identity), None)

    def tagged(self, tag: str) -> VersionEntry | None:
        return next((version for version in self.versions if tag in version.tags), None)

    def find(self, name: str, *, removed_too: bool = False) -> VersionEntry:
        """Finds a version by `latest`, by its number, by a tag, or by the beginning of its id."""
        if name == LATEST:
            if not self.latest:
                hint = "; `arrayfs dataset recover` brings one back" * bool(self.versions)
                raise NotFound(f"it has no versions{hint}")
            return self.latest
        found = [each for each in self.versions if name == each.name or name in each.tags]
        if not found and _ID_PREFIX.fullmatch(name):
            found = [each for each in self.versions if each.id.startswith(name)]
        if len(found) > 1:
            raise BadRequest(f"{name} could be {' or '.join(each.name for each in found)}")
        if not found:
            latest = f"; the latest is {self.latest.name}" if self.latest else ""
            raise NotFound(f"it has no version {brief(name)}{latest}")
        if found[0].removed and not removed_too:
            raise NotFound(f"{name} was removed; `arrayfs dataset recover` brings it back")
        return found[0]

    def add(self, identity: str) -> VersionEntry:
        self.versions.append(VersionEntry(self.next_number, identity))
        self.next_number += 1
        return self.versions[-1]

    def check_free(self, tag: str, identity: str | None = None) -> None:
        if (owner := self.tagged(tag)) and owner.id != identity and not owner.removed:
            raise BadRequest(f"the tag {tag} is on {owner.name}; --force moves it")

    def put_tag(self, tag: str, version: VersionEntry) -> None:
        if owner := self.tagged(tag):
            owner.tags.remove(tag)
        version.tags = sorted([*version.tags, tag])


@dataclass
class Manifest:
    created: str = ""
    message: str = ""
    parent: str | None = None
    table: Ref | None = None
    columns: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each column, flattened as in a record, how many rows hold each type."""
    stored_bytes: int = 0
    """The size of the values in volumes, each counted as often as it is used."""
    linked_bytes: int = 0
    new_bytes: int = 0
    added_rows: int = 0
    changed_rows: int = 0
    removed_rows: int = 0
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.table.entries if self.table else 0

    @classmethod
    def parse(cls, data: Bytes) -> Self:
        document = _parse(data, "arrayfs-dataset-version")
        fields = {
            name: expect(document.get(name), type(example), name)
            for name, example in vars(cls()).items()
            if example is not None
        }
        if len(fields["columns"]) > limits.COLUMNS:
            raise Damaged(f"it has more columns than the limit of {limits.COLUMNS:,}")
        for name, counts in fields["columns"].items():
            for count in expect(counts, dict, f"the column {brief(name)}").values():
                expect(count, int, f"each count of the column {brief(name)}")
        table = _ref_from_json(document.get("table"))
        return cls(parent=document.get("parent"), table=table, **fields)

    def dump(self) -> bytes:
        return _dump("arrayfs-dataset-version", vars(self) | {"table": _ref_to_json(self.table)})
