"""The `arrayfs` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys

import click

from arrayfs import __version__
from arrayfs.core.base.errors import ArrayfsError
from arrayfs.daemon.cli import data, datasets, mounting, operating
from arrayfs.daemon.cli.flags import examples
from arrayfs.daemon.process import raise_descriptor_limit
from arrayfs.daemon.terminal import printable
from arrayfs.daemon.urls import hide_from_process_list


@click.group(
    commands=[*mounting.COMMANDS, *data.COMMANDS, *operating.COMMANDS, datasets.dataset],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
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


def main() -> None:
    hide_from_process_list()
    raise_descriptor_limit()
    words = sys.argv[1:]
    if words[2:3] == ["-o"] and "/" in words[0]:  # As mount.fuse3 calls us: SOURCE DIR -o OPTIONS.
        words.insert(0, "mount-helper")
    try:
        cli(words, prog_name="arrayfs")
    except (ArrayfsError, OSError) as error:
        sys.exit(f"arrayfs: {printable(str(error))}")
