"""An array of the engine for Python code that blocks, and `computed`, which makes one."""

import operator
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import trio
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arrayfs.core import blocking, limits, paths
from arrayfs.core.arrays import regions
from arrayfs.core.arrays.array import Array, Axis
from arrayfs.core.arrays.computed import Computed
from arrayfs.core.arrays.regions import Grid
from arrayfs.core.content import Item
from arrayfs.core.engine import Engine
from arrayfs.core.errors import BadRequest
from arrayfs.core.files.file import File
from arrayfs.core.limits import MiB

T = TypeVar("T")


class LazyArray:
    """Views and indexing give another; `numpy.asarray` and `read` do the work."""

    def __init__(self, root: Callable[[Engine], Array], path: Sequence[str] = ()) -> None:
        self._root = root
        self._path = tuple(path)
        self._opened: tuple[blocking.Runtime, Array] | None = None
        array = self._array()
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, len(array.shape)
        self.labels = tuple(axis.label for axis in array.axes)

    def __repr__(self) -> str:
        return f"<arrayfs array {self.dtype} {self.shape}>"

    def view(self, path: str) -> "LazyArray":
        """Views as in a mount, such as `slice=z=5/downsample=2,2`."""
        return LazyArray(self._root, [*self._path, *filter(None, path.split("/"))])

    def __getitem__(self, index: Any) -> "LazyArray":
        items = index if isinstance(index, tuple) else (index,)
        try:
            return self.view("slice=" + (",".join(map(_spell, items)) or "..."))
        except BadRequest as error:
            raise IndexError(str(error)) from error

    def read(self) -> NDArray[Any]:
        array, out = self._array(), np.empty(self.shape, self.dtype)
        if out.size:
            _run(lambda: array.read(regions.whole(out.shape), out))
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a lazy array cannot be read without a copy")
        return np.asarray(self.read(), dtype)

    def save(self, path: str | Path) -> None:
        """Write a file in the encoding that its suffix names, such as `.tif`."""
        array, target = self._array(), Path(path)

        async def write() -> None:
            item = await paths.follow(array, ["data" + target.suffix.lower()])
            if not isinstance(item, File):
                raise BadRequest(f"{target.suffix} is a folder, and only a file can be saved")
            with closing(await item.open()) as file:
                async with await trio.open_file(target, "wb") as output:
                    for offset in range(0, file.size, MiB):
                        await output.write(await file.read(offset, MiB))

        _run(write)

    def _array(self) -> Array:
        runtime = blocking.runtime()
        if self._opened is None or self._opened[0] is not runtime:  # Another after a fork.
            item: Item = _run(lambda: paths.follow(self._root(runtime.engine), self._path))
            if not isinstance(item, Array):
                raise BadRequest(f"{self._path[-1]} is no view")
            self._opened = runtime, item
        return self._opened[1]


def _run(work: Callable[[], Awaitable[T]]) -> T:
    return blocking.runtime().run(work)


def _spell(item: Any) -> str:
    if isinstance(item, slice):
        return ":".join(map(_spell, (item.start, item.stop, item.step)))
    if isinstance(item, bool):
        raise TypeError("a lazy array cannot be indexed by booleans")
    return "..." if item is ... else "None" if item is None else str(operator.index(item))


def computed(
    function: Callable[[tuple[slice, ...]], ArrayLike],
    *,
    shape: Sequence[int],
    dtype: DTypeLike,
    chunks: Sequence[int],
    labels: Sequence[str] | None = None,
) -> LazyArray:
    """An array whose chunks `function` makes when they are read.

    It is given one slice for each axis, and must give those elements, the same each time. It runs
    in several threads at once, and must not itself wait for arrayfs.
    """
    names = [""] * len(shape) if labels is None else labels
    if not len(shape) == len(chunks) == len(names):
        raise BadRequest("shape, chunks and labels must have the same length")
    axes = [
        Axis(operator.index(size), Grid(operator.index(chunk)), label=label)
        for size, chunk, label in zip(shape, chunks, names, strict=True)
    ]
    if not all(0 <= axis.size <= limits.FILE_BYTES and axis.grid.size > 0 for axis in axes):
        raise BadRequest("each size must be from 0 to 2^63 - 1, and each chunk at least 1")
    name = getattr(function, "__name__", "a computed array")
    made: dict[Engine, Array] = {}

    def root(engine: Engine) -> Array:
        """The same for all its views, which so share its cached chunks."""
        if engine not in made:
            made[engine] = Computed(engine, name, axes, dtype, function)
        return made[engine]

    return LazyArray(root)
