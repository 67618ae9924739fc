"""Killing writers, and the mount under them, at random moments."""

import errno
import io
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from random import Random
from typing import Any

import numpy as np

from scripts.scenarios import pattern
from scripts.scenarios.harness import FORK, MIB, PATIENCE, Check, Trial, fork, scenario, wait_for
from scripts.scenarios.outsider import LocalStore, StoredArray, empty_store
from scripts.scenarios.pattern import Wrong, content, expect
from scripts.scenarios.rig import Store, mounted

FILE, RENAMED, ARRAY = range(3)
KEYS = {FILE: "file", RENAMED: "renamed"}
PIECES = 8


class Writers:
    """Three processes that store version after version: in place, by a rename, and to an array."""

    def __init__(self, trial: Trial, store: Store | LocalStore) -> None:
        self._store, self._root, self._size = store, trial.folder / "mnt", trial.size(2, 0.25)
        side = trial.size(512, 64)
        self._array = StoredArray(store, "array", (side, side), (side // 4, side // 2))
        self._places = pattern.places(side * side).reshape(side, side)
        self._begun, self._acknowledged = FORK.RawArray("i", 3), FORK.RawArray("i", 3)
        self._interrupted = 0
        self._misread: list[str] = []
        self._array.create(pattern.words(ARRAY, 0, self._places))
        for owner, key in KEYS.items():
            store.put(key, self._content(owner, 0))

    def start(self, random: Random) -> None:
        """Returns at a random moment of their work."""
        before = list(self._acknowledged)
        self._processes = [fork(lambda _, n=owner: self._work(n))[0] for owner in range(3)]
        owner = random.randrange(3)
        one = wait_for(lambda: self._look() or self._acknowledged[owner] > before[owner], "a write")
        self._look()
        time.sleep(random.uniform(0, min(one, 1)))

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        wait_for(lambda: not any(p.is_alive() for p in self._processes), "the writers", PATIENCE)
        self._interrupted += sum(map(int.__gt__, self._begun, self._acknowledged))

    def faults(self, mount_was_killed: bool) -> list[str]:
        """The store and the mount must agree, on nothing torn and nothing acknowledged lost."""
        try:
            self._check_array(mount_was_killed)
            self._check_file(RENAMED, may_be_cut=False)
            # The kernel closes a killed writer's file as if the writer had.
            self._check_file(FILE, may_be_cut=not mount_was_killed)
            if strange := set(os.listdir(self._root)) - {"array", "draft", *KEYS.values()}:
                raise Wrong(f"{sorted(strange)} are left behind")
        except Wrong as error:
            return [str(error)]
        return []

    def _look(self) -> None:
        """Meanwhile a reader sees whole versions, and none older than was stored as it began."""
        least = list(self._acknowledged)
        try:
            data = (self._root / KEYS[RENAMED]).read_bytes()
            expect(data, self._content(RENAMED, version := pattern.version_of(data, RENAMED)))
            self._check_version(RENAMED, version, least[RENAMED])
            values = np.load(io.BytesIO((self._root / "array@/data.npy").read_bytes()))
            self._check_chunks(values, self._array.regions().values(), least[ARRAY])
        except (Wrong, OSError) as error:
            if getattr(error, "errno", None) != errno.ESTALE:
                self._misread.append(f"{type(error).__name__}: {error}")

    def _check_chunks(self, values: pattern.Words, regions: Iterable[Any], least: int) -> None:
        versions = pattern.versions_in(values, ARRAY, self._places)
        for region in regions:
            if len(seen := np.unique(versions[region]).tolist()) > 1:
                raise Wrong(f"the array mixes the versions {seen} in {region}")
            self._check_version(ARRAY, seen[0], least)

    def _check_array(self, may_mix: bool) -> None:
        stored = self._array.read()
        regions = self._array.regions().values() if may_mix else [...]
        self._check_chunks(stored, regions, self._acknowledged[ARRAY])
        expect(np.load(self._root / "array@/data.npy").tobytes(), stored.tobytes())

    def _check_file(self, owner: int, may_be_cut: bool) -> None:
        stored = self._store.get(KEYS[owner])
        if stored is None:
            raise Wrong(f"{KEYS[owner]} is gone")
        version = pattern.version_of(stored, owner) if stored else self._begun[owner]
        self._check_version(owner, version, self._acknowledged[owner])
        cut = may_be_cut and version > self._acknowledged[owner]
        expect(stored, self._content(owner, version)[: len(stored) if cut else None])
        expect((self._root / KEYS[owner]).read_bytes(), stored)

    def _check_version(self, owner: int, version: int, least: int) -> None:
        if not least <= version <= self._begun[owner]:
            raise Wrong(f"{KEYS.get(owner, 'array')} has version {version} after {least}")

    def checks(self, kind: str, faults: list[str]) -> Iterator[Check]:
        yield Check.some(f"{kind}: writes interrupted", self._interrupted)
        yield Check.none(f"{kind}: torn or lost", faults)
        yield Check.none(f"{kind}: wrong or failed reads meanwhile", self._misread)

    def _work(self, owner: int) -> None:
        with suppress(OSError):  # The mount is gone; or else `start` will wait in vain.
            while True:
                self._begun[owner] += 1
                self._write(owner, self._begun[owner])
                self._acknowledged[owner] = self._begun[owner]

    def _write(self, owner: int, version: int) -> None:
        if owner == ARRAY:
            path, data = "array@/data.raw", pattern.words(ARRAY, version, self._places).tobytes()
        else:
            path, data = "file" if owner == FILE else "draft", self._content(owner, version)
        with open(self._root / path, "wb") as file:
            for start in range(0, len(data), step := len(data) // PIECES):
                file.write(data[start : start + step])
                file.flush()
        if owner == RENAMED:
            (self._root / path).rename(self._root / KEYS[RENAMED])

    def _content(self, owner: int, version: int) -> bytes:
        return content(owner, int(self._size * MIB), version)


@scenario
def kill_writers(trial: Trial) -> Iterator[Check]:
    """`kill -9` of three writers at a random moment, 50 times on each kind of store."""
    random, rounds = Random(trial.seed), trial.size(50, 3)
    for kind in trial.size(["GCS", "local"], ["GCS"]):
        with empty_store(trial, kind) as store:
            writers, faults = Writers(trial, store), list[str]()
            with mounted(trial, store, "--allow-writes") as mount:
                for _ in range(rounds):
                    writers.start(random)
                    writers.kill()
                    faults += writers.faults(mount_was_killed=False)
                yield mount.memory_check()
        yield from writers.checks(kind, faults)
    yield mount.log_check()


@scenario
def kill_writing_mount(trial: Trial) -> Iterator[Check]:
    """`kill -9` of a mount under three writers, 20 times on each kind of store."""
    random, rounds = Random(trial.seed), trial.size(20, 1)
    for kind in trial.size(["GCS", "local"], ["local"]):
        with empty_store(trial, kind) as store:
            writers, faults = Writers(trial, store), list[str]()
            for turn in range(rounds + 1):
                with mounted(trial, store, "--allow-writes", "--ttl=0") as mount:
                    faults += writers.faults(mount_was_killed=True)
                    if turn < rounds:
                        writers.start(random)
                        mount.kill()
                        writers.kill()
        yield from writers.checks(kind, faults)
    yield mount.log_check()
