"""Formats and verbs from other packages."""

import dataclasses
import json
import sys
import tomllib

import numpy as np
import pytest
import trio

import arrayfs as package
from arrayfs.core.base.errors import BadRequest, Changed
from arrayfs.core.formats.descriptor import Format, Lazy
from arrayfs.core.namespace import plugins, registry
from arrayfs.core.runtime.context import ReadContext, VersionPins
from tests.core.api.test_copy import copy
from tests.core.writing.test_outside_writers import TileWriter
from tests.support.docs import examples
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend
from tests.support.samples import ramp, zarr_objects

PIXELS = ramp((3, 4), "uint8")


def test_the_format_of_the_manual(tmp_path, local, mount, arrayfs):
    (code,) = [each for each in examples("extending.md", "python") if "arrayfs.Format" in each]
    (project,) = [each for each in examples("extending.md", "toml") if "arrayfs.formats" in each]
    formats = tomllib.loads(project)["project"]["entry-points"]["arrayfs.formats"]
    (tmp_path / "arrayfs_idx.py").write_text(code)
    (metadata := tmp_path / "arrayfs_idx-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: arrayfs-idx\nVersion: 1.0\n")
    lines = [f"{name} = {value}" for name, value in (formats | {"lost": "absent:FORMAT"}).items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[arrayfs.formats]", *lines]))
    data = b"\0\0\x08\2" + np.array(PIXELS.shape, ">u4").tobytes() + PIXELS.tobytes()
    local.put_all({"a.idx": data, "cut.idx": data[:-1], "notes": b"text"})
    mnt = mount(local, "--list-views", env={"PYTHONPATH": str(tmp_path)})
    np.testing.assert_array_equal(np.load(mnt / "a.idx@/slice=1/data.npy"), PIXELS[1], strict=True)
    assert json.loads((mnt / "a.idx@/info.json").read_text())["format"] == "idx"
    assert "a.idx@" in [path.name for path in mnt.path.iterdir()]
    assert "truncated" in arrayfs("why", mnt / "cut.idx@", check=False).stdout
    assert "absent:FORMAT cannot be loaded" in arrayfs("why", mnt / "notes@", check=False).stdout


class Tail(package.Array):
    """Written as the manual says: it has only `read` and `cost`."""

    def __init__(self, base):
        axes = [dataclasses.replace(base.axes[0], size=base.shape[0] - 1), *base.axes[1:]]
        super().__init__(base.engine, base.name, base.format, axes, base.dtype, base.attributes)
        self.whole = base

    def shifted(self, region):
        return (range(region[0].start + 1, region[0].stop + 1, region[0].step), *region[1:])

    async def read(self, region, out):
        await self.whole.read(self.shifted(region), out)

    def cost(self, region):
        return self.whole.cost(self.shifted(region))


@pytest.mark.parametrize("mapped", [False, True])
async def test_a_view_with_its_own_read_keeps_freshness_and_pinned_versions(mapped):
    async def tail(array, arguments):
        return package.map_chunks(Tail(array), np.copy) if mapped else Tail(array)

    backend = MemoryBackend(zarr_objects(PIXELS, (3, 4)))
    async with open_paths(backend) as paths:
        verb = package.Verb("tail", package.Array, "tail=", tail)
        view = await plugins._apply(verb, (await paths.node("@")).content, "")
        region, out, pins = (range(2), range(4)), np.empty((2, 4), "uint8"), VersionPins()
        await view.read_with(region, out, ReadContext(pins=pins))
        np.testing.assert_array_equal(out, PIXELS[1:])
        backend.put("c/0/0", zarr_objects(PIXELS + 1, (3, 4))["c/0/0"])
        await view.read_with(region, out, ReadContext(since=trio.current_time()))
        np.testing.assert_array_equal(out, PIXELS[1:] + 1)
        with pytest.raises(Changed):
            await view.read_with(region, out, ReadContext(pins=pins))


class Unmarked(TileWriter):
    name = "lost"
    marker = ""


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(plugins, "broken", {})
    registry.writers.cache_clear()
    yield lambda *formats: monkeypatch.setattr(plugins, "installed_formats", lambda: formats)
    registry.writers.cache_clear()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Lazy("absent", "writing:Writer"), "No module named 'absent'"),
        (sys.exit, "SystemExit"),
        (object, "no ArrayWriter"),
        (TileWriter, "with the name lost"),
        (Unmarked, "must have a marker"),
    ],
)
def test_a_writer_that_fails_to_load_is_left_out(tmp_path, install, caplog, make, cause):
    install(Format("odd", writers={"lost": make, "tiles": TileWriter}))
    assert list(registry.writers()) == ["zarr3", "zarr2", "n5", "precomputed", "tiles"]
    assert "the writer lost is left out" in caplog.text
    assert cause in caplog.text
    package.create(tmp_path / "a", shape=PIXELS.shape, dtype="uint8").write(PIXELS)
    copy(tmp_path / "a", tmp_path / "b")
    np.testing.assert_array_equal(package.open(tmp_path / "b"), PIXELS)
    with pytest.raises(BadRequest, match=f"the format lost cannot be written: .*odd.*{cause}"):
        registry.writers()["lost"]
    with pytest.raises(BadRequest, match=f"cannot be created: the format lost .*{cause}"):
        package.create(tmp_path / "c", shape=4, dtype="uint8", format="lost")
    assert not (tmp_path / "c").exists()


def test_an_unknown_writer_is_told_from_a_format_that_failed_to_load(install):
    install()
    plugins.broken["format", "lost"] = "its plugin is gone"
    with pytest.raises(BadRequest, match="lost cannot be written: its plugin is gone"):
        registry.writers()["lost"]
    with pytest.raises(BadRequest, match="must be zarr3, zarr2, n5, precomputed, not 'other'"):
        registry.writers()["other"]
