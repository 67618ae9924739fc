"""What a local folder's listing shows of links and other names that are no plain files."""

import os

import pytest

from arrayfs.core.stores.local import LocalBackend
from arrayfs.core.stores.store import Store


@pytest.mark.parametrize("confined", [False, True])
async def test_a_listing_agrees_with_asking_for_each_name(tmp_path, confined):
    source, outside = tmp_path / "source", tmp_path / "outside"
    for folder in source, outside:
        (folder / "folder").mkdir(parents=True)
        (folder / "file").write_bytes(folder.name.encode())
    for name in "file", "folder":
        (source / f"inner-{name}").symlink_to(name)
        (source / f"outer-{name}").symlink_to(outside / name)
    (source / "dangling").symlink_to("nowhere")
    os.mkfifo(source / "pipe")
    store = Store(LocalBackend(str(source), confined), 20)
    listing = await store.list("")
    files = ["dangling", "file", "inner-file"] + ["outer-file"] * (not confined)
    assert listing.objects == {name: await store.stat(name) for name in files}
    assert listing.folders == ["folder", "inner-folder"] + ["outer-folder"] * (not confined)
