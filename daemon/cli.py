"""The `arrayfs` command. Each subcommand imports what it needs, so that `--help` is quick."""

import logging
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

from arrayfs import __version__
from arrayfs.core.errors import ArrayfsError
from arrayfs.daemon import logs
from arrayfs.daemon.dataset_cli import dataset
from arrayfs.daemon.settings import OPTIONS, Settings, parse_settings, split_mount_options
from arrayfs.daemon.urls import hide_from_process_list

F = TypeVar("F", bound=Callable[..., Any])


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _with_settings(mounting: bool, only: Sequence[str] = ()) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for name, option in reversed(OPTIONS.items()):
            if (mounting or not option.mount_only) and name in (only or OPTIONS):
                flag = "--" + name.replace("_", "-")
                kind: dict[str, Any] = {"metavar": option.metavar, "multiple": option.repeats}
                if not option.metavar:
                    kind["is_flag"] = True
                command = click.option(flag, help=option.help, **kind)(command)
        return command

    return decorate


def _settings(flags: Mapping[str, object], options: Sequence[str] = ()) -> Settings:
    given = {
        name: "\n".join(value) if isinstance(value, tuple) else str(value)
        for name, value in flags.items()
        if value not in (None, False, ())
    }
    return parse_settings(split_mount_options(options) | given)


def _run(command: Callable[..., Awaitable[None]], *arguments: object) -> None:
    import trio

    logs.log_to_stderr(logging.WARNING, "arrayfs: %(message)s")
    trio.run(command, *arguments)
    sys.stdout.flush()


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples(
        "arrayfs demo",
        "arrayfs mount gs://lab-data ~/data",
        "ls ~/data/brain.zarr@",
        "cp ~/data/brain.zarr@/slice=100:164/downsample=1,4,4/cast=float32/data.npy .",
        "arrayfs unmount ~/data",
    ),
)
@click.version_option(__version__, message="arrayfs %(version)s")
def cli() -> None:
    """Mount a bucket, and read the arrays inside it as plain files.

    Add @ to a name to look inside it. There, a folder named verb=arguments is a lazy view.
    """


@cli.command(
    epilog=_examples(
        "arrayfs mount gs://bucket/prefix /mnt/b",
        "arrayfs mount s3://open-data /mnt/b --anonymous --memory 4G",
        "arrayfs mount /data/archive /mnt/b -o ttl=0,allow_other",
    )
)
@click.argument("source")
@click.argument("mountpoint")
@_with_settings(mounting=True)
@click.option("-o", "options", multiple=True, metavar="A,B=C", help="The same, as mount options.")
def mount(source: str, mountpoint: str, options: Sequence[str], **flags: str | bool) -> None:
    """Mount SOURCE, and return when it is usable.

    SOURCE is gs://bucket[/prefix], s3://bucket[/prefix], http(s)://host/path,
    hf://org/repo[@revision], file:///path or a plain path.
    """
    from arrayfs.daemon import launch

    launch.mount(source, mountpoint, _settings(flags, options))


@cli.command(epilog=_examples("arrayfs unmount /mnt/b"))
@click.argument("mountpoint")
@click.option("--lazy", is_flag=True, help="Detach it now, and end it when its last user leaves.")
def unmount(mountpoint: str, lazy: bool) -> None:
    """End a mount."""
    from arrayfs.daemon import mounts

    mounts.unmount(mountpoint, lazy)


@cli.command(epilog=_examples("arrayfs why /mnt/b/vol.zarr@/data.npy", "arrayfs why /mnt/b"))
@click.argument("path")
def why(path: str) -> None:
    """Say why PATH cannot be opened, or why its last read or write failed.

    For a mount point, list the recent failures. Exits with 1 if something is wrong.
    """
    from arrayfs.daemon.why import explain

    sys.exit(explain(path))


@cli.command(epilog=_examples("arrayfs ls gs://bucket", "arrayfs ls -l gs://bucket/vol.zarr@"))
@click.argument("path")
@click.option("-l", "--long", is_flag=True, help="Show sizes and times.")
@_with_settings(mounting=False)
def ls(path: str, long: bool, **flags: str | bool) -> None:
    """List SOURCE/path without a mount."""
    from arrayfs.daemon.browse import list_folder

    _run(list_folder, path, _settings(flags), long)


@cli.command(epilog=_examples("arrayfs info gs://bucket/vol.zarr@/downsample=1,4,4"))
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Describe a checkpoint as JSON too.")
@_with_settings(mounting=False)
def info(path: str, as_json: bool, **flags: str | bool) -> None:
    """Describe SOURCE/path without a mount: a checkpoint as a table, all else as JSON."""
    from arrayfs.daemon.browse import show_info

    _run(show_info, path, _settings(flags), as_json)


@cli.command(epilog=_examples("arrayfs cat gs://bucket/vol.zarr@/slice=5/data.npy > plane.npy"))
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@_with_settings(mounting=False)
def cat(paths: Sequence[str], **flags: str | bool) -> None:
    """Write SOURCE/path to standard output without a mount."""
    from arrayfs.daemon.browse import print_files

    _run(print_files, paths, _settings(flags))


@cli.command(
    epilog=_examples("arrayfs view gs://bucket", "arrayfs view train@/shuffle=7 --port 8080")
)
@click.argument("source")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: a free one]")
@click.option("--ttl", metavar=OPTIONS["ttl"].metavar, help=OPTIONS["ttl"].help)
@_with_settings(mounting=False)
def view(source: str, port: int, **flags: str | bool) -> None:
    """Browse SOURCE in a web page on this machine, until interrupted.

    Prints the page's address, which holds a secret token.
    """
    from arrayfs.daemon.viewer.command import view_source

    _run(view_source, source, port, _settings(flags))


@cli.command(
    epilog=_examples(
        "arrayfs verify gs://bucket/model.safetensors", "arrayfs verify vol.zarr@/slice=0:64"
    )
)
@click.argument("path")
@_with_settings(mounting=False)
def verify(path: str, **flags: str | bool) -> None:
    """Read SOURCE/path through, check every stored checksum, and print SHA-256 digests.

    Lists each damaged part, and then exits with 1.
    """
    from arrayfs.daemon.verify import verify_location

    _run(verify_location, path, _settings(flags))


_REACHING = ("anonymous", "credentials", "endpoint")


def _sizes(_: object, __: object, text: str | None) -> tuple[int, ...]:
    words = text.strip("()[] ,").lower().replace("x", ",").split(",") if text is not None else []
    try:
        return tuple(map(int, words))
    except ValueError:
        raise click.BadParameter("write whole numbers, such as 64,64,64") from None


@cli.command(
    epilog=_examples(
        "arrayfs copy gs://bucket/vol.n5 vol.zarr --chunks 64,128,128 --codec zstd",
        "arrayfs copy vol.zarr@/slice=0:64/cast=float32 s3://bucket/part.zarr",
        "arrayfs copy image.zarr@/downsample=1,2,2 image.zarr@/scale=1",
    )
)
@click.argument("src")
@click.argument("dst")
@click.option(
    "--format",
    type=click.Choice(["zarr3", "zarr2", "n5", "precomputed"], case_sensitive=False),
    help="[default: zarr3, or by the suffix .n5 or .precomputed]",
)
@click.option("--chunks", metavar="N,N,...", callback=_sizes, help="-1 is a whole axis.")
@click.option("--shards", metavar="N,N,...", callback=_sizes, help="For zarr3 and precomputed.")
@click.option("--codec", metavar="NAME", help="none, zstd, gzip, blosc or compressed_segmentation.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--overwrite", is_flag=True, help="Replace an array, or an unfinished other copy.")
@_with_settings(mounting=False, only=(*_REACHING, "memory"))
@click.option(
    "--source-options",
    metavar="A,B=C",
    help="Reach SRC by these instead, such as anonymous,endpoint=URL.",
)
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
    from arrayfs.core.copying.describing import Wishes
    from arrayfs.daemon.copying import copy_array

    settings = _settings(flags)
    if split_mount_options([source_options or ""]).keys() - _REACHING:
        raise click.UsageError(f"--source-options takes only {', '.join(_REACHING)}")
    reading = settings if source_options is None else _settings({}, [source_options])
    wishes = Wishes(format or "", chunks, shards, codec or "")
    copy_array((src, reading), (dst, settings), wishes, overwrite, scheduler)


@cli.command(
    epilog=_examples(
        "arrayfs warm /mnt/b/vol.zarr@/slice=0:64",
        "arrayfs warm gs://bucket/model.safetensors --cache-dir ~/.cache/arrayfs",
    )
)
@click.argument("path")
@_with_settings(mounting=False)
def warm(path: str, **flags: str | bool) -> None:
    """Fetch what a file, a folder or a view needs into the cache.

    PATH lies in a mount, or is SOURCE/path with --cache-dir.
    """
    from arrayfs.daemon import caching

    caching.warm(path, _settings(flags))


@cli.command(epilog=_examples("arrayfs refresh /mnt/b/vol.zarr", "arrayfs refresh /mnt/b"))
@click.argument("path")
@_with_settings(mounting=False)
def refresh(path: str, **flags: str | bool) -> None:
    """Drop what is known of PATH and of all below it, in memory and on disk.

    PATH lies in a mount, or is SOURCE/path with --cache-dir.
    """
    from arrayfs.daemon import caching

    caching.refresh(path, _settings(flags))


@cli.command(
    epilog=_examples("arrayfs cache", "arrayfs cache --clear --cache-dir /var/cache/arrayfs")
)
@click.option("--cache-dir", metavar="DIR", help="[default: those of the running mounts]")
@click.option("--clear", is_flag=True, help="Empty it. Mounts that use it go on working.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cache(cache_dir: str | None, clear: bool, as_json: bool) -> None:
    """Show or clear the disk cache."""
    from arrayfs.daemon.caching import show_cache

    show_cache(cache_dir, clear, as_json)


@cli.command(epilog=_examples("arrayfs status --watch", "arrayfs status /mnt/b --json"))
@click.argument("mountpoint", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@click.option("--watch", is_flag=True, help="Print it again every second.")
def status(mountpoint: str | None, as_json: bool, watch: bool) -> None:
    """Show mounts, throughput, hit rates, memory, requests and recent errors."""
    from arrayfs.daemon.status import show_status

    show_status(mountpoint, as_json, watch)


@cli.command(epilog=_examples("arrayfs trace /mnt/b --seconds 10 -o slow.json"))
@click.argument("mountpoint")
@click.option("--seconds", type=float, default=10, show_default=True, help="How long to record.")
@click.option(
    "-o",
    "--output",
    default="arrayfs-trace.json",
    show_default=True,
    metavar="FILE",
    help="Where to write it; - is standard output.",
)
def trace(mountpoint: str, seconds: float, output: str) -> None:
    """Record the steps of a mount's reads, for Perfetto or chrome://tracing."""
    from arrayfs.daemon.tracing import write_trace

    write_trace(mountpoint, seconds, output)


@cli.command(
    epilog=_examples("arrayfs doctor", "arrayfs doctor gs://bucket --cache-dir /ssd/cache")
)
@click.argument("source", required=False)
@click.option("--config", metavar="FILE", help="Check this configuration of the daemon too.")
@click.option("--allow-other", is_flag=True, help="Check that other users can be let in.")
@_with_settings(mounting=False)
def doctor(source: str | None, config: str | None, **flags: str | bool) -> None:
    """Check FUSE, credentials and the cache folder, and say how to mend each.

    With SOURCE, also try to reach it. Exits with 1 if there is a problem.
    """
    from arrayfs.daemon.doctor import examine

    sys.exit(examine(source, config, _settings(flags)))


@cli.command(epilog=_examples("arrayfs daemon --config /etc/arrayfs/arrayfs.toml"))
@click.option(
    "--config",
    "path",
    metavar="FILE",
    help="[default: arrayfs/arrayfs.toml in /etc for root, else in ~/.config]",
)
@click.option("--check", is_flag=True, help="Only say whether the configuration is valid.")
def daemon(path: str | None, check: bool) -> None:
    """Keep the configured mounts up. SIGHUP reloads the configuration; SIGTERM ends it."""
    from arrayfs.daemon import config, supervisor

    path = path or config.default_path()
    if check:
        print(logs.printable(f"{path} is valid; mounts: {len(config.load(path).mounts)}"))
    else:
        supervisor.run_daemon(path)


@cli.group(epilog=_examples("arrayfs service install"))
def service() -> None:
    """Set arrayfs up as a systemd service, and for fstab."""


@service.command(epilog=_examples("sudo arrayfs service install", "arrayfs service install --user"))
@click.option("--user", is_flag=True, help="Install a unit and a configuration for yourself.")
@click.option("--root", metavar="DIR", help="Write below DIR, for an image or a package.")
def install(user: bool, root: str | None) -> None:
    """Put the systemd units, the mount helper and an example configuration in place."""
    from arrayfs.daemon import install

    install.install(user, root)


@cli.command("mount-helper", hidden=True)
@click.argument("source")
@click.argument("mountpoint")
@click.option("-o", "options", multiple=True)
@click.option("-s", "sloppy", is_flag=True)
@click.option("-f", "fake", is_flag=True)
@click.option("-n", "-v", is_flag=True, expose_value=False)
@click.option("-t", expose_value=False)
def mount_helper(
    source: str, mountpoint: str, options: Sequence[str], sloppy: bool, fake: bool
) -> None:
    """Mount on behalf of mount(8)."""
    from arrayfs.daemon import mount_helper

    mount_helper.mount(source, mountpoint, options, sloppy, fake)


@cli.command(epilog=_examples("arrayfs demo", "arrayfs demo ~/try-arrayfs"))
@click.argument("folder", required=False)
def demo(folder: str | None) -> None:
    """Build a sample bucket in FOLDER, mount it, and read from it."""
    from arrayfs.daemon.demo import run_demo

    run_demo(folder)


cli.add_command(dataset)


def main() -> None:
    hide_from_process_list()
    words = sys.argv[1:]
    if words[2:3] == ["-o"] and "/" in words[0]:  # As mount.fuse3 calls us: SOURCE DIR -o OPTIONS.
        words.insert(0, "mount-helper")
    try:
        cli(words, prog_name="arrayfs")
    except (ArrayfsError, OSError) as error:
        sys.exit(f"arrayfs: {logs.printable(str(error))}")
