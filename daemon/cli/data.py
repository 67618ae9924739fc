"""The commands that read or copy data without a mount."""

from collections.abc import Sequence

import click

from arrayfs.daemon.cli.flags import (
    ACCESS_FLAGS,
    SOURCE_OPTIONS,
    examples,
    run,
    settings_from,
    with_settings,
)
from arrayfs.daemon.settings import OPTIONS, split_mount_options


@click.command(epilog=examples("arrayfs ls gs://bucket", "arrayfs ls -l gs://bucket/vol.zarr@"))
@click.argument("path")
@click.option("-l", "--long", is_flag=True, help="Show sizes and times.")
@with_settings(mounting=False)
def ls(path: str, long: bool, **flags: str | bool) -> None:
    """List SOURCE/path without a mount."""
    from arrayfs.daemon.commands.browse import list_folder

    run(list_folder, path, settings_from(flags), long)


@click.command(epilog=examples("arrayfs info gs://bucket/vol.zarr@/downsample=1,4,4"))
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Describe a checkpoint as JSON too.")
@with_settings(mounting=False)
def info(path: str, as_json: bool, **flags: str | bool) -> None:
    """Describe SOURCE/path without a mount: a checkpoint as a table, all else as JSON."""
    from arrayfs.daemon.commands.browse import show_info

    run(show_info, path, settings_from(flags), as_json)


@click.command(epilog=examples("arrayfs cat gs://bucket/vol.zarr@/slice=5/data.npy > plane.npy"))
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@with_settings(mounting=False)
def cat(paths: Sequence[str], **flags: str | bool) -> None:
    """Write SOURCE/path to standard output without a mount."""
    from arrayfs.daemon.commands.browse import print_files

    run(print_files, paths, settings_from(flags))


@click.command(
    epilog=examples("arrayfs view gs://bucket", "arrayfs view train@/shuffle=7 --port 8080")
)
@click.argument("source")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: a free one]")
@click.option("--ttl", metavar=OPTIONS["ttl"].metavar, help=OPTIONS["ttl"].help)
@with_settings(mounting=False)
def view(source: str, port: int, **flags: str | bool) -> None:
    """Browse SOURCE in a web page on this machine, until interrupted.

    Prints the page's address, which holds a secret token.
    """
    from arrayfs.daemon.viewer.command import view_source

    run(view_source, source, port, settings_from(flags))


@click.command(
    epilog=examples(
        "arrayfs verify gs://bucket/model.safetensors", "arrayfs verify vol.zarr@/slice=0:64"
    )
)
@click.argument("path")
@with_settings(mounting=False)
def verify(path: str, **flags: str | bool) -> None:
    """Read SOURCE/path through, check every stored checksum, and print SHA-256 digests.

    Lists each damaged part, and then exits with 1.
    """
    from arrayfs.daemon.commands.verify import verify_location

    run(verify_location, path, settings_from(flags))


class _FormatChoice(click.Choice[str]):
    """The choices are loaded when they are needed, since the registry is slow to import."""

    def __init__(self) -> None:
        self.case_sensitive = False

    @property
    def choices(self) -> Sequence[str]:  # type: ignore[override]
        from arrayfs.core.namespace import registry

        return tuple(registry.writers())

    def get_invalid_choice_message(self, value: str, ctx: click.Context | None) -> str:
        from arrayfs.core.namespace import plugins

        message = super().get_invalid_choice_message(value, ctx)  # This loads the writers.
        cause = plugins.broken.get(("writer", value)) or plugins.broken.get(("format", value))
        return f"the format {value} cannot be written: {cause}" if cause else message


def _sizes(_: object, __: object, text: str | None) -> tuple[int, ...]:
    words = text.strip("()[] ,").lower().replace("x", ",").split(",") if text is not None else []
    try:
        return tuple(map(int, words))
    except ValueError:
        raise click.BadParameter("write whole numbers, such as 64,64,64") from None


@click.command(
    epilog=examples(
        "arrayfs copy gs://bucket/vol.n5 vol.zarr --chunks 64,128,128 --codec zstd",
        "arrayfs copy vol.zarr@/slice=0:64/cast=float32 s3://bucket/part.zarr",
        "arrayfs copy image.zarr@/downsample=1,2,2 image.zarr@/scale=1",
    )
)
@click.argument("src")
@click.argument("dst")
@click.option(
    "--format",
    type=_FormatChoice(),
    help="[default: zarr3, or by the suffix .n5 or .precomputed]",
)
@click.option("--chunks", metavar="N,N,...", callback=_sizes, help="-1 is a whole axis.")
@click.option("--shards", metavar="N,N,...", callback=_sizes, help="For zarr3 and precomputed.")
@click.option("--codec", metavar="NAME", help="none, zstd, gzip, blosc or compressed_segmentation.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--overwrite", is_flag=True, help="Replace an array, or an unfinished other copy.")
@with_settings(mounting=False, only=(*ACCESS_FLAGS, "memory"))
@SOURCE_OPTIONS
def copy(
    src: str,
    dst: str,
    format: str | None,
    chunks: Sequence[int],
    shards: Sequence[int],
    codec: str | None,
    scheduler: str | None,
    overwrite: bool,
    source_options: str | None,
    **flags: str | bool,
) -> None:
    """Store the array or view SRC as a new array, or as the level PYRAMID@/scale=NUMBER.

    If it is interrupted, the same command goes on where it stopped.
    """
    from arrayfs.core.api.copying.destinations import CopyOptions
    from arrayfs.daemon.commands.copying import copy_array

    settings = settings_from(flags)
    if split_mount_options([source_options or ""]).keys() - ACCESS_FLAGS:
        raise click.UsageError(f"--source-options takes only {', '.join(ACCESS_FLAGS)}")
    reading = settings if source_options is None else settings_from({}, [source_options])
    options = CopyOptions(format or "", chunks, shards, codec or "")
    copy_array((src, reading), (dst, settings), options, overwrite, scheduler)


COMMANDS = [ls, info, cat, view, verify, copy]
