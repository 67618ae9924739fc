"""Verifying a record dataset: every index entry, every checksum, and every value's encoding."""

import hashlib
from contextlib import closing
from functools import partial

from arrayfs.core.encodings.tar import Tar
from arrayfs.core.io.file import File, read_through
from arrayfs.core.model.records.dataset import Record
from arrayfs.core.model.records.reader import naming_value
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.scanner import Scanner
from arrayfs.core.model.records.values import BYTES
from arrayfs.core.verify.audit import Audit, Verifier

_REPORTED_FAULTS = 1000


async def verify_records(records: Records, audit: Audit, name: str) -> str | None:
    """The digest is that of `stream.tar`."""
    tar, digest, done, expected = Tar(records), hashlib.sha256(), 0, 0

    def check(batch: list[Record]) -> File:
        for record in batch:
            for value in record.values:
                decodes = value.type.decode is not BYTES.decode and not value.type.is_converted
                if decodes and value.data is not None:  # The tar converts the others.
                    with naming_value(record, value):
                        value.type.decode(value.data)
        return tar.encode(batch)

    for warning in records.dataset.warnings:
        audit.skip(name or records.name, warning)
    for part in records.dataset.parts():
        with audit.part():
            await part.check()
    with closing(Scanner(records, tar.to_load, check)) as scanner:
        while batch := await scanner.next():
            with audit.part():
                file = batch.unwrap()
                done += file.size
                estimate = done * records.length // batch.positions.stop
                audit.expect(estimate - expected)
                expected = estimate
                async for data in read_through(file):
                    await records.engine.compute(partial(digest.update, data), len(data))
                    audit.advance(len(data))
            if len(audit.faults) >= _REPORTED_FAULTS:
                audit.skip(name or records.name, f"all from record {batch.positions.stop} on")
                break
    digest.update(tar.trailer)
    if name and not audit.faults:
        audit.hashed(name, digest.hexdigest())
    return digest.hexdigest()


RECORDS_VERIFIER = Verifier(Records, verify_records)
