"""`arrayfs demo`: a small bucket on disk, mounted, and read as a user would read it."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from arrayfs.core.api.arrays.constructors import create
from arrayfs.core.base.errors import BadRequest
from arrayfs.daemon.process import given_descriptor_limit

_SHAPE, _CHUNKS = (64, 256, 256), (16, 64, 64)
_NOTES = "A sample bucket. vol.zarr is a zarr v3 volume of three blurred spheres.\n"


def run_demo(folder: str | None) -> None:
    home = Path(folder).absolute() if folder else Path(tempfile.mkdtemp(prefix="arrayfs-demo-"))
    bucket, mountpoint = home / "bucket", home / "mnt"
    _write_bucket(bucket)
    mountpoint.mkdir(exist_ok=True)
    print(f"Wrote a sample bucket. The commands below run in {home}.")
    _show(home, "arrayfs mount bucket mnt")
    view = "mnt/vol.zarr@/slice=24:40/downsample=1,4,4/cast=float32"
    load = f'import numpy; a = numpy.load("{view}/data.npy"); print(a.shape, a.dtype, a.max())'
    _show(home, "ls mnt")
    _show(home, "cat mnt/notes.txt")
    _show(home, "ls -l mnt/vol.zarr@")
    _show(home, "od -An -tu2 -w12 mnt/vol.zarr@/slice=32,100:103,100:106/data.raw")
    _show(home, f"python -c {shlex.quote(load)}")
    _show(home, "arrayfs why mnt/vol.zarr@/slice=99", fails=True)
    program = "arrayfs" if shutil.which("arrayfs") else shlex.quote(os.path.abspath(sys.argv[0]))
    print(f"\nThe bucket stays mounted at {mountpoint}. When you are done:")
    print(f"  {program} unmount {shlex.quote(str(mountpoint))}")


def _show(home: Path, command: str, fails: bool = False) -> None:
    print(f"\n$ {command}", flush=True)
    program, *arguments = shlex.split(command)
    ours = {"python": [sys.executable], "arrayfs": [sys.executable, "-m", "arrayfs"]}
    with given_descriptor_limit():
        result = subprocess.run([*ours.get(program, [program]), *arguments], cwd=home)
    if bool(result.returncode) != fails:
        raise BadRequest(f"the demo stopped at `{command}`")


def _write_bucket(bucket: Path) -> None:
    notes = bucket / "notes.txt"
    if bucket.exists() and not (notes.is_file() and notes.read_bytes() == _NOTES.encode()):
        raise BadRequest(f"{bucket} exists and is not the demo's; name another folder")
    bucket.mkdir(parents=True, exist_ok=True)
    notes.write_text(_NOTES)
    z, y, x = np.indices(_SHAPE, sparse=True)
    values = np.zeros(_SHAPE)
    for at_z, at_y, at_x, radius in ((32, 90, 90, 40), (24, 170, 150, 30), (40, 70, 190, 20)):
        values += 3000 * np.exp(-((z - at_z) ** 2 + (y - at_y) ** 2 + (x - at_x) ** 2) / radius**2)
    volume = create(
        bucket / "vol.zarr",
        shape=_SHAPE,
        dtype="uint16",
        chunks=_CHUNKS,
        labels=[*"zyx"],
        overwrite=True,
    )
    volume[...] = values.astype("uint16")
