"""The commands that look after mounts, their caches and the daemon."""

import sys

import click

from arrayfs.daemon.cli.flags import examples, settings_from, with_settings
from arrayfs.daemon.terminal import printable


@click.command(epilog=examples("arrayfs why /mnt/b/vol.zarr@/data.npy", "arrayfs why /mnt/b"))
@click.argument("path")
def why(path: str) -> None:
    """Say why PATH cannot be opened, or why its last read or write failed.

    For a mount point, list the recent failures. Exits with 1 if something is wrong.
    """
    from arrayfs.daemon.commands.why import explain

    sys.exit(explain(path))


@click.command(
    epilog=examples(
        "arrayfs warm /mnt/b/vol.zarr@/slice=0:64",
        "arrayfs warm gs://bucket/model.safetensors --cache-dir ~/.cache/arrayfs",
    )
)
@click.argument("path")
@with_settings(mounting=False)
def warm(path: str, **flags: str | bool) -> None:
    """Fetch what a file, a folder or a view needs into the cache.

    PATH lies in a mount, or is SOURCE/path with --cache-dir.
    """
    from arrayfs.daemon.commands import caching

    caching.warm(path, settings_from(flags))


@click.command(epilog=examples("arrayfs refresh /mnt/b/vol.zarr", "arrayfs refresh /mnt/b"))
@click.argument("path")
@with_settings(mounting=False)
def refresh(path: str, **flags: str | bool) -> None:
    """Drop what is known of PATH and of all below it, in memory and on disk.

    PATH lies in a mount, or is SOURCE/path with --cache-dir.
    """
    from arrayfs.daemon.commands import caching

    caching.refresh(path, settings_from(flags))


@click.command(
    epilog=examples("arrayfs cache", "arrayfs cache --clear --cache-dir /var/cache/arrayfs")
)
@click.option("--cache-dir", metavar="DIR", help="[default: those of the running mounts]")
@click.option("--clear", is_flag=True, help="Empty it. Mounts that use it go on working.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cache(cache_dir: str | None, clear: bool, as_json: bool) -> None:
    """Show or clear the disk cache."""
    from arrayfs.daemon.commands.caching import show_cache

    show_cache(cache_dir, clear, as_json)


@click.command(epilog=examples("arrayfs status --watch", "arrayfs status /mnt/b --json"))
@click.argument("mountpoint", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@click.option("--watch", is_flag=True, help="Print it again every second.")
def status(mountpoint: str | None, as_json: bool, watch: bool) -> None:
    """Show mounts, throughput, hit rates, memory, requests and recent errors."""
    from arrayfs.daemon.commands.status import show_status

    show_status(mountpoint, as_json, watch)


@click.command(epilog=examples("arrayfs trace /mnt/b --seconds 10 -o slow.json"))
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
    from arrayfs.daemon.commands.tracing import write_trace

    write_trace(mountpoint, seconds, output)


@click.command(
    epilog=examples("arrayfs doctor", "arrayfs doctor gs://bucket --cache-dir /ssd/cache")
)
@click.argument("source", required=False)
@click.option("--config", metavar="FILE", help="Check this configuration of the daemon too.")
@click.option("--allow-other", is_flag=True, help="Check that other users can be let in.")
@with_settings(mounting=False)
def doctor(source: str | None, config: str | None, **flags: str | bool) -> None:
    """Check FUSE, credentials and the cache folder, and say how to mend each.

    With SOURCE, also try to reach it. Exits with 1 if there is a problem.
    """
    from arrayfs.daemon.commands.doctor import examine

    sys.exit(examine(source, config, settings_from(flags)))


@click.command(epilog=examples("arrayfs daemon --config /etc/arrayfs/arrayfs.toml"))
@click.option(
    "--config",
    "path",
    metavar="FILE",
    help="[default: arrayfs/arrayfs.toml in /etc for root, else in ~/.config]",
)
@click.option("--check", is_flag=True, help="Only say whether the configuration is valid.")
def daemon(path: str | None, check: bool) -> None:
    """Keep the configured mounts up. SIGHUP reloads the configuration; SIGTERM ends it."""
    from arrayfs.daemon.supervisor import config, running

    path = path or config.default_path()
    if check:
        print(printable(f"{path} is valid; mounts: {len(config.load(path).mounts)}"))
    else:
        running.run_daemon(path)


@click.group(epilog=examples("arrayfs service install"))
def service() -> None:
    """Set arrayfs up as a systemd service, and for fstab."""


@service.command(epilog=examples("sudo arrayfs service install", "arrayfs service install --user"))
@click.option("--user", is_flag=True, help="Install a unit and a configuration for yourself.")
@click.option("--root", metavar="DIR", help="Write below DIR, for an image or a package.")
def install(user: bool, root: str | None) -> None:
    """Put the systemd units, the mount helper and an example configuration in place."""
    from arrayfs.daemon.supervisor import install

    install.install(user, root)


COMMANDS = [why, warm, refresh, cache, status, trace, doctor, daemon, service]
