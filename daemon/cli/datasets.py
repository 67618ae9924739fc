"""The flags of `arrayfs dataset ...`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, get_args

import click

from arrayfs.daemon.cli.flags import (
    ACCESS_FLAGS,
    SOURCE_OPTIONS,
    F,
    examples,
    setting_flag,
    settings_from,
)

if TYPE_CHECKING:
    from arrayfs.daemon.datasets.commands import Commands

_FORCE_TAGS = click.option("--force", is_flag=True, help="Move a tag that another version has.")
_SOURCE_FLAGS = [
    click.option(
        "--from",
        "from",
        metavar="SOURCE",
        help="A folder of media; a CSV, JSON or Parquet file; hf://datasets/ORG/NAME; a record "
        "dataset; or module:function.",
    ),
    click.option(
        "-f",
        "--file",
        metavar="YAML",
        help="Take these flags from a file. Without --from, ./dataset.yaml is used.",
    ),
    click.option("--link/--no-link", default=None, help="Leave media where they are."),
    click.option("--labels/--no-labels", default=None, help="Label media by folder (default)."),
    click.option("--key", metavar="COLUMN", help="Key rows by it, not by path or number."),
    click.option(
        "--type",
        "types",
        multiple=True,
        metavar="COLUMN=TYPE",
        help="Read its cells as int, float, bool or json, not text. Repeatable.",
    ),
    click.option("--encoding", metavar="NAME", help="Of text files, if it cannot be told."),
    click.option("--delimiter", metavar="CHAR", help="Of a CSV file, if it cannot be told."),
    click.option(
        "--quotes/--no-quotes", default=None, help="Whether quotes enclose cells or are only text."
    ),
    click.option("--decimal", metavar="CHAR", help="The decimal mark, for --type."),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether a CSV file's first row names its columns.",
    ),
    click.option(
        "--header-line", type=click.IntRange(1), metavar="N", help="Where a CSV file's header is."
    ),
    click.option("--select", metavar="A.B", help="Where the rows are in a JSON file."),
    click.option("--subset", metavar="NAME", help="Of a Hugging Face dataset."),
    click.option("--split", metavar="NAME", help="Of a source that has several; `all` joins them."),
]


def source_flags(command: F) -> F:
    for flag in reversed(_SOURCE_FLAGS):
        command = flag(command)
    return command


def _epilog(lines: Sequence[str]) -> str:
    return examples(*(f"arrayfs dataset {line}" for line in lines))


@click.group(
    epilog=_epilog(
        ["build pets --from photos/ --tag first", "diff pets@v0 pets@v1", "copy pets gs://b/pets"]
    )
)
def dataset() -> None:
    """Build, version and share datasets.

    DATASET is a folder, or a URL such as gs://bucket/pets. DATASET@VERSION names a version by its
    number (v3), a tag, or the beginning of its id.
    """


def _command(
    name: str, *usages: str, settings: Sequence[str] = ACCESS_FLAGS
) -> Callable[[Callable[..., None]], click.Command]:
    def decorate(function: Callable[..., None]) -> click.Command:
        command = dataset.command(name, epilog=_epilog([f"{name} {e}" for e in usages]))(function)
        command.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."))
        for setting in settings:
            setting_flag(setting)(command)
        return command

    return decorate


def _commands(flags: dict[str, Any]) -> "Commands":
    from arrayfs.daemon.datasets.commands import Commands

    as_json = flags.pop("as_json")
    return Commands(settings_from({name: value for name, value in flags.items() if value}), as_json)


@_command(
    "build",
    "pets --from photos/",
    "gs://bucket/pets --from breeds.csv --key file_name --patch -m 'Add breeds'",
    "-f dataset.yaml --append",
    settings=(*ACCESS_FLAGS, "allow_links"),
)
@click.argument("location", metavar="[DATASET]", required=False)
@source_flags
@click.option("--overwrite", is_flag=True, help="Keep only the source's rows (default).")
@click.option("--patch", is_flag=True, help="Merge them into the latest version by key.")
@click.option("--append", is_flag=True, help="Add them to the latest version as new rows.")
@click.option("-t", "--tag", "tags", multiple=True, metavar="TAG", help="May be repeated.")
@click.option("-m", "--message", metavar="TEXT", help="What this version is about.")
@_FORCE_TAGS
def build(
    location: str | None,
    tags: Sequence[str],
    message: str | None,
    force: bool,
    **flags: Any,
) -> None:
    """Make the next version of DATASET from a source. A failure publishes nothing."""
    from arrayfs.core.datasets.changeset import Mode
    from arrayfs.daemon.datasets.build_plan import plan_build
    from arrayfs.daemon.terminal import warn

    modes = [mode for mode in get_args(Mode) if flags.pop(mode)]
    plan = plan_build(location, tags, message, modes, flags, warn)
    _commands(flags).build(plan, force)


@_command("list", "gs://bucket/datasets")
@click.argument("folder", default=".")
def list_datasets(folder: str, **flags: Any) -> None:
    """List the datasets that lie directly in FOLDER."""
    _commands(flags).list_datasets(folder)


@_command("info", "pets@v3")
@click.argument("location", metavar="DATASET[@VERSION]")
def info(location: str, **flags: Any) -> None:
    """Describe a version: its names, its message, and its columns."""
    _commands(flags).info(location)


@_command("summary", "pets")
@click.argument("location", metavar="DATASET[@VERSION]")
def summary(location: str, **flags: Any) -> None:
    """Count a version's rows and bytes, and what it changed."""
    _commands(flags).summary(location)


@_command("head", "pets -n 20")
@click.argument("location", metavar="DATASET[@VERSION]")
@click.option("-n", "--rows", type=click.IntRange(0), default=5, metavar="N", help="[default: 5]")
def head(location: str, rows: int, **flags: Any) -> None:
    """Show the first rows. Media are described, not fetched."""
    _commands(flags).head(location, rows)


@_command("history", "pets --removed")
@click.argument("location", metavar="DATASET")
@click.option("--removed", is_flag=True, help="Show the versions that can be recovered too.")
def history(location: str, removed: bool, **flags: Any) -> None:
    """List the versions, the newest first."""
    _commands(flags).history(location, removed)


@_command("tag", "pets@v3 paper", "pets --remove paper", "pets")
@click.argument("location", metavar="DATASET[@VERSION]")
@click.argument("tags", metavar="[TAG]...", nargs=-1)
@click.option("--remove", is_flag=True, help="Take the tags away.")
@_FORCE_TAGS
def tag(location: str, tags: Sequence[str], remove: bool, force: bool, **flags: Any) -> None:
    """Tag a version. Without a TAG, list the tags."""
    if remove and not tags:
        raise click.UsageError("--remove needs a TAG")
    _commands(flags).tag(location, tags, remove, force)


@_command("diff", "pets@v0 pets@v1", "pets@paper gs://bucket/pets")
@click.argument("old", metavar="A")
@click.argument("new", metavar="B")
def diff(old: str, new: str, **flags: Any) -> None:
    """List the rows added, removed and changed from version A to B. No value is fetched."""
    _commands(flags).diff(old, new)


@_command("copy", "pets@v3 gs://bucket/pets", "s3://open/pets pets --source-options anonymous")
@click.argument("source", metavar="SRC[@VERSION]")
@click.argument("destination", metavar="DST")
@SOURCE_OPTIONS
@_FORCE_TAGS
def copy(
    source: str, destination: str, source_options: str | None, force: bool, **flags: Any
) -> None:
    """Copy a version with its id and tags, sending only what DST lacks.

    If it is interrupted, the same command goes on where it stopped.
    """
    _commands(flags).copy(source, destination, source_options, force)


@_command("remove", "pets@v2", "pets@v2 --force")
@click.argument("location", metavar="DATASET[@VERSION]")
@click.option("--force", is_flag=True, help="For good, so that the next gc frees its space.")
def remove(location: str, force: bool, **flags: Any) -> None:
    """Remove a version, or without @VERSION all. It can be recovered until gc forgets it."""
    _commands(flags).remove(location, force)


@_command("recover", "pets@v2")
@click.argument("location", metavar="DATASET[@VERSION]")
def recover(location: str, **flags: Any) -> None:
    """Bring back a removed version, or without @VERSION all."""
    _commands(flags).recover(location)


@_command("gc", "pets --dry-run", "pets --keep-days 0")
@click.argument("location", metavar="DATASET")
@click.option(
    "--keep-days",
    type=click.IntRange(0, 1_000_000),
    default=7,
    metavar="N",
    help="Keep a removed version recoverable for so long. [default: 7]",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
def gc(location: str, keep_days: int, dry_run: bool, **flags: Any) -> None:
    """Delete what no version needs, live or recoverable. It gives way to builds and copies."""
    _commands(flags).gc(location, keep_days, dry_run)
