"""What `dataset build` is to do: its flags, merged with dataset.yaml."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arrayfs.core.api.datasets.sources.detect import open_source
from arrayfs.core.api.datasets.sources.handler import is_handler, open_handler
from arrayfs.core.api.datasets.sources.recipe import read_recipe
from arrayfs.core.api.datasets.sources.source import CHECKS, Options, ReadState, RowSource, Warn
from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.datasets.changeset import Mode
from arrayfs.core.stores.sources import Access, scheme_of
from arrayfs.daemon import mounts

_RECIPES = ("dataset.yaml", "dataset.yml")
_REPEATS = 5


@dataclass(frozen=True)
class BuildPlan:
    dataset: str
    tags: Sequence[str]
    message: str
    mode: Mode
    source: str
    options: Options
    code_folder: str | None
    """Where to look for the module, if `source` is a function."""

    def open(self, access: Access, warn: Warn) -> RowSource:
        """Blocks. An endpoint or a key file is for the dataset's store, unless that is local."""
        if scheme_of(self.dataset) not in ("", "file", scheme_of(self.source)):
            access = dataclasses.replace(access, endpoint=None, credentials=None)
        state = ReadState(self.options, access, _limit_repeats(warn))
        if self.code_folder is not None:
            return open_handler(self.source, self.code_folder, state)
        return open_source(self.source, state)


def _limit_repeats(warn: Warn) -> Warn:
    """Shows only the first few warnings that have the same cause."""
    counts = Counter[str]()

    def warn_of(message: str) -> None:
        counts[cause := message.rpartition(": ")[2]] += 1
        if counts[cause] <= _REPEATS:
            warn(message + " (further cases are not shown)" * (counts[cause] == _REPEATS))

    return warn_of


def plan_build(
    dataset: str | None,
    tags: Sequence[str],
    message: str | None,
    modes: Sequence[Mode],
    flags: dict[str, Any],
    warn: Warn,
) -> BuildPlan:
    """Flags that were not given are None or empty. The source's flags are popped from `flags`."""
    option_names = [each.name for each in dataclasses.fields(Options)]
    given = {name: flags.pop(name) for name in ["from", "file", *option_names]}
    if len(modes) > 1:
        raise BadRequest(f"--{modes[0]} and --{modes[1]} exclude each other")
    given |= {"name": dataset, "tags": tuple(tags), "message": message}
    given = _checked({name: value for name, value in given.items() if value not in (None, ())})
    recipe = _recipe_path(given)
    written = read_recipe(recipe, warn) if recipe else {}
    chosen = written | given | {"types": written.get("types", {}) | given.get("types", {})}
    for key, flag in {"name": "DATASET", "from": "--from SOURCE"}.items():
        if not chosen.get(key):
            other = f"set `{key}` in {recipe}" if recipe else f"write a {_RECIPES[0]}"
            raise BadRequest(f"give {flag}, or {other}")
    source, code_folder = chosen["from"], None
    if is_handler(source):
        folder = "" if "from" in given else os.path.dirname(recipe or "")
        if os.path.lexists(os.path.join(folder, source)):
            source = os.path.join(folder, source)
        else:
            code_folder = folder
            _check_own_code(source, None if "from" in given else recipe)
    return BuildPlan(
        chosen["name"],
        chosen.get("tags", ()),
        chosen.get("message", ""),
        modes[0] if modes else written.get("mode", "overwrite"),
        source,
        Options(**{name: chosen[name] for name in option_names if name in chosen}),
        code_folder,
    )


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    if bad := [each for each in given.get("types", ()) if "=" not in each]:
        raise BadRequest(f"--type takes COLUMN=TYPE, not {brief(bad[0])}")
    if "types" in given:
        given["types"] = dict(each.rsplit("=", 1) for each in given["types"])
    for name in given.keys() & CHECKS.keys():
        try:
            given[name] = CHECKS[name](given[name])
        except BadRequest as error:
            raise BadRequest(f"--{name.removesuffix('s')}: {error}") from None
    return given


def _recipe_path(given: dict[str, Any]) -> str | None:
    if "file" not in given and given.get("from", "").lower().endswith((".yaml", ".yml")):
        given["file"] = given.pop("from")
    path: str | None = given.get("file")
    if path is None and "from" not in given:
        return next(filter(os.path.exists, _RECIPES), None)
    if path and "://" in path:
        raise BadRequest(f"{path}: a dataset.yaml can run code, so it must be a local file")
    return path


def _check_own_code(handler: str, recipe: str | None) -> None:
    if recipe and mounts.locate(recipe):
        raise BadRequest(
            f"{recipe} lies in a mount, so the code that it names is not run; "
            f"if you trust it, add --from {handler}"
        )
