"""A record dataset, or a view of one, as a folder."""

from collections.abc import AsyncGenerator
from typing import Any

from arrayfs.core.model.content import Content, Member
from arrayfs.core.model.records.columns import ColumnsFolder
from arrayfs.core.model.records.reader import RecordReader
from arrayfs.core.model.records.tree import RecordsFolder


class Records(RecordReader, Content):
    kind = "records"

    async def describe(self) -> dict[str, Any]:
        return {
            "length": self.length,
            "columns": {key: str(column) for key, column in self.columns.items()},
            "shards": len(self.dataset.parts()),
            "warnings": self.dataset.warnings,
        } | self.dataset.describe()

    async def member(self, name: str) -> Content | None:
        if name == "records":
            return RecordsFolder(self)
        return ColumnsFolder(self) if name == "columns" else None

    async def members(self) -> AsyncGenerator[Member]:
        yield Member("columns")
        yield Member("records")
