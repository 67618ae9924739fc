"""Google Cloud Storage as a backend: reading, listing and removing objects."""

from collections.abc import Iterator
from contextlib import contextmanager

from arrayfs.core.base.errors import CannotList, NotFound, StoreFailed
from arrayfs.core.base.limits import MiB
from arrayfs.core.stores.backend import (
    Attempt,
    Download,
    Listing,
    ObjectInfo,
    Span,
)
from arrayfs.core.stores.cloud import (
    HISTORY,
    CloudBackend,
    ObjectMetadata,
    Put,
    UploadSession,
)
from arrayfs.core.stores.gcs_client import Forbidden, GcsClient, UnexplainedNotFound
from arrayfs.core.stores.gcs_uploads import ResumableUpload, Rewrite, SingleUpload
from arrayfs.core.stores.http_objects import (
    foreign_reply,
    range_header,
    redirected_away,
)
from arrayfs.core.stores.http_reply import Reply

_LISTED_FIELDS = "items(name,size,generation,updated),prefixes,nextPageToken"
_ATTRIBUTES = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
    "customTime",
    "kmsKeyName",
    "metadata",
    "storageClass",
)


class GcsBackend(GcsClient, CloudBackend):
    part_bytes = 32 * MiB  # Parts are large, since they go in turn and each costs a round trip.
    encoding_attribute = "contentEncoding"

    def head(self, key: str, attempt: Attempt) -> ObjectMetadata:
        with self._get_object(self.url_for(self.path_of(key), {}), {}, key, attempt) as reply:
            item = self.document(reply, key)
        attributes = {name: item[name] for name in _ATTRIBUTES if item.get(name)}
        history = str(attributes.get("metadata", {}).get(HISTORY, ""))
        return ObjectMetadata(key, self.describe(item, key), history, attributes)

    @contextmanager
    def download(
        self, key: str, span: Span, pinned: str, unless: str, attempt: Attempt
    ) -> Iterator[Download]:
        query = {"alt": "media", "ifGenerationMatch": pinned, "ifGenerationNotMatch": unless}
        # Unless we accept gzip, GCS unpacks an object stored so, and ignores the range.
        headers = {"Accept-Encoding": "gzip", **range_header(span)}
        url = self.url_for("/download" + self.path_of(key), query)
        with self._get_object(url, headers, key, attempt) as reply:
            generation = reply.headers.get("x-goog-generation", "")
            if reply.url != url and not generation:
                raise redirected_away(reply, self.locate(key))
            yield self._as_download(reply, key, generation, attempt)

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        query = {
            "prefix": self.root + prefix + stem,
            "delimiter": "/",
            "maxResults": str(limit),
            "pageToken": str(cursor or ""),
            "fields": _LISTED_FIELDS,
            "prettyPrint": "false",
        }
        url = self.url_for(self.objects_path, query)
        try:
            with self.request("GET", url, {}, prefix + stem, attempt) as reply:
                page = self.document(reply, prefix)
        except NotFound as error:
            raise StoreFailed(
                f"gs://{self._bucket}: no such bucket, or HTTP 404 came from something other than "
                "GCS, such as a proxy"
            ) from error
        except Forbidden as error:
            raise CannotList(str(error)) from error
        if page and not page.keys() & {"kind", "items", "prefixes", "nextPageToken"}:
            raise self._not_gcs(prefix)
        skip = len(self.root + prefix)
        return Listing(
            {item["name"][skip:]: self.describe(item, prefix) for item in page.get("items") or ()},
            [folder[skip:-1] for folder in page.get("prefixes") or () if len(folder) > skip],
            page.get("nextPageToken") or None,
        )

    def session(self, put: Put) -> UploadSession:
        if isinstance(put.source, ObjectMetadata):
            return Rewrite(self, put, put.source)
        if put.size > 2 * self.part_bytes:
            return ResumableUpload(self, put, put.source, self.part_bytes)
        return SingleUpload(self, put, put.source)

    def remove(self, key: str, expected: ObjectInfo, attempt: Attempt) -> None:
        url = self.url_for(self.path_of(key), {"ifGenerationMatch": expected.generation})
        with self.request("DELETE", url, {}, key, attempt):
            pass

    @contextmanager
    def _get_object(
        self, url: str, headers: dict[str, str], key: str, attempt: Attempt
    ) -> Iterator[Reply]:
        """Raises NotFound only if GCS says so, or else if a listing lacks the object too.

        Emulators send a bare 404, and so does a proxy that has lost its route.
        """
        for _ in range(2):  # The object may have been created just before the listing.
            with self.request("GET", url, headers, key, attempt, None, (404, 410)) as reply:
                if reply.status not in (404, 410):
                    yield reply
                    return
                if not isinstance(error := self._error_for(reply, key), UnexplainedNotFound):
                    raise error
            if not self._is_listed(key, attempt):
                raise error
        raise foreign_reply(reply, self.locate(key), "GCS")

    def _is_listed(self, key: str, attempt: Attempt) -> bool:
        folder, slash, name = key.rpartition("/")
        cursor = None
        while True:
            page = self.list(folder + slash, name, cursor, 1000, attempt)
            if name in page.objects or page.cursor is None:
                return name in page.objects
            cursor = page.cursor
