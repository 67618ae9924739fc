"""What the commands share: flags for the settings, and the examples in their help."""

import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

from arrayfs.daemon import logs
from arrayfs.daemon.settings import OPTIONS, Settings, parse_settings, split_mount_options

F = TypeVar("F", bound=Callable[..., Any])

ACCESS_FLAGS = ("anonymous", "credentials", "endpoint")
_WITHOUT_MOUNT = (*ACCESS_FLAGS, "memory", "cache_dir", "cache_size", "timeout", "allow_links")
SOURCE_OPTIONS = click.option(
    "--source-options",
    metavar="A,B=C",
    help="Reach SRC by these instead, such as anonymous,endpoint=URL.",
)


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def setting_flag(name: str) -> Callable[[F], F]:
    option = OPTIONS[name]
    kind: dict[str, Any] = {"metavar": option.metavar, "multiple": option.repeats}
    if not option.metavar:
        kind["is_flag"] = True
    return click.option("--" + name.replace("_", "-"), help=option.help, **kind)


def with_settings(mounting: bool, only: Sequence[str] = ()) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for name in reversed(OPTIONS):
            if (mounting or name in _WITHOUT_MOUNT) and name in (only or OPTIONS):
                command = setting_flag(name)(command)
        return command

    return decorate


def settings_from(flags: Mapping[str, object], options: Sequence[str] = ()) -> Settings:
    given = {
        name: "\n".join(value) if isinstance(value, tuple) else str(value)
        for name, value in flags.items()
        if value not in (None, False, ())
    }
    return parse_settings(split_mount_options(options) | given)


def run(command: Callable[..., Awaitable[None]], *arguments: object) -> None:
    import trio

    logs.log_warnings()
    trio.run(command, *arguments)
    sys.stdout.flush()
