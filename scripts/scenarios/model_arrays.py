"""Arrays, and the NumPy arrays that say what they must hold. Each operation returns what it did."""

import errno
import io
import os
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np

from scripts.scenarios.model_files import fails
from scripts.scenarios.outsider import LocalStore, StoredArray
from scripts.scenarios.pattern import WORD, Words, Wrong, expect
from scripts.scenarios.rig import Store

LAYOUTS = {"cube": ((8, 12, 10), (4, 4, 5)), "sheet": ((60, 400), (30, 100))}
MOST_CREATED = 5


class ArrayModel:
    def __init__(self, root: Path, store: Store | LocalStore, random: Random) -> None:
        self._root, self._random = root, random
        self._stored = {name: StoredArray(store, name, *layout) for name, layout in LAYOUTS.items()}
        self._arrays = {name: self._values(shape) for name, (shape, _) in LAYOUTS.items()}
        for name, stored in self._stored.items():
            stored.create(self._arrays[name])
        self.operations = [
            *[self.load] * 3,
            self.save,
            self.to_file,
            self.patch,
            self.patch_mapped,
            self.save_wrongly,
            self.create,
        ]
        self.outside_operations = [self.outside_chunk, self.patch_beside_an_outsider]

    def load(self) -> str:
        path, view = self._view()
        expect(np.load(path / "data.npy").tobytes(), view.tobytes())
        expect((path / "data.raw").read_bytes(), view.tobytes())
        return self._name(path)

    def save(self) -> str:
        path, view = self._view()
        view[...] = self._values(view.shape)
        np.save(path / "data.npy", np.array(view, order="C"))
        return self._written(path, view)

    def to_file(self) -> str:
        path, view = self._view()
        view[...] = self._values(view.shape)
        view.tofile(path / "data.raw")
        return self._written(path, view)

    def patch(self) -> str:
        """As `dd conv=notrunc` does: any bytes, also parts of elements."""
        path, view = self._view()
        held = bytearray(view.tobytes())
        with open(path / "data.raw", "r+b", 0) as file:
            for at in self._random.choices(range(len(held)), k=2):
                data = self._random.randbytes(min(self._random.randint(1, 9000), len(held) - at))
                os.pwrite(file.fileno(), data, at)
                held[at : at + len(data)] = data
        view[...] = np.frombuffer(held, np.uint64).reshape(view.shape)
        return self._written(path, view)

    def patch_mapped(self) -> str:
        path, view = self._view()
        mapped = np.load(path / "data.npy", mmap_mode="r+")
        for at in self._random.choices(range(view.size), k=3):
            mapped.flat[at] = view.flat[at] = self._random.getrandbits(64)
        mapped.flush()
        del mapped
        return self._written(path, view)

    def save_wrongly(self) -> str:
        path, view = self._view()
        values = self._values(view.shape)
        fault = self._random.choice(["shape", "dtype", "end"])
        wrong = {"shape": np.append(values, values), "dtype": values.astype(np.float32)}
        np.save(whole := io.BytesIO(), wrong.get(fault, values))
        if fault == "end":
            # That cannot be told from a file which is yet to be finished, so `close` may pass.
            with suppress(OSError):
                (path / "data.npy").write_bytes(whole.getvalue()[:-WORD])
        else:
            with fails(errno.EINVAL, errno.EFBIG):
                (path / "data.npy").write_bytes(whole.getvalue())
        return f"{fault} {self._written(path, view)}"

    def create(self) -> str:
        if len(self._arrays) >= len(LAYOUTS) + MOST_CREATED:
            return "nothing"
        name = f"new-{len(self._arrays)}.zarr"
        shape = [self._random.randint(1, 20) for _ in range(self._random.randint(1, 3))]
        self._arrays[name] = self._values(shape)
        (self._root / f"{name}@").mkdir()
        np.save(self._root / f"{name}@/data.npy", self._arrays[name])
        return f"{name} {shape}"

    def outside_chunk(self) -> str:
        return self._replace_chunk(self._random.choice(list(self._stored)))

    def patch_beside_an_outsider(self) -> str:
        """What another stores while our file is open must survive beside our one element."""
        name = self._random.choice(list(self._stored))
        values, value = self._arrays[name], self._random.getrandbits(64)
        at = self._random.randrange(values.size)
        with open(self._root / f"{name}@/data.raw", "r+b", 0) as file:
            os.pwrite(file.fileno(), value.to_bytes(WORD, "little"), at * WORD)
            key = self._replace_chunk(name)
        values.flat[at] = value
        self._check_stored(name)
        return f"{name} at {at}, beside {key}"

    def audit(self) -> None:
        for name, values in self._arrays.items():
            expect(np.load(self._root / f"{name}@/data.npy").tobytes(), values.tobytes())
            self._check_stored(name)

    def _replace_chunk(self, name: str) -> str:
        stored = self._stored[name]
        key, region = self._random.choice(list(stored.regions().items()))
        self._arrays[name][region] = self._values(stored.chunks)
        stored.put(key, self._arrays[name][region])
        return key

    def _view(self) -> tuple[Path, Words]:
        """A folder in the mount, and the part of the model that it stands for."""
        random = self._random
        name = random.choice([*self._arrays, *self._stored])
        path, view = self._root / f"{name}@", self._arrays[name]
        if random.random() < 0.7:
            # Few enough bounds that a path comes up again, with what was cached under it.
            starts = [random.choice([0, size // 3]) for size in view.shape]
            step = random.choice([1, 1, 2, -1])
            path /= "slice=" + ",".join(f"{start}::{step}" for start in starts)
            view = view[tuple(slice(start, None, step) for start in starts)]
        if random.random() < 0.3:
            order = random.sample(range(view.ndim), view.ndim)
            path, view = path / f"transpose={','.join(map(str, order))}", view.transpose(order)
        return path, view

    def _values(self, shape: tuple[int, ...] | list[int]) -> Words:
        generator = np.random.default_rng(self._random.getrandbits(64))
        return generator.integers(0, 1 << 64, shape, np.uint64)

    def _written(self, path: Path, view: Words) -> str:
        self._check_stored(self._name(path).partition("@")[0])
        if self._random.random() < 0.5:
            expect(np.load(path / "data.npy").tobytes(), view.tobytes())
        return self._name(path)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._root))

    def _check_stored(self, name: str) -> None:
        if (
            name in self._stored
            and (wrong := self._stored[name].read() != self._arrays[name]).any()
        ):
            raise Wrong(f"{wrong.sum()} stored elements of {name} differ")
