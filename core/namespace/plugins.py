"""Verbs from installed packages. A path can only choose among them, never name code."""

import functools
import logging
import re
from typing import Any

from arrayfs.core.model.content import Content, Verb

log = logging.getLogger(__name__)

GROUP = "arrayfs.verbs"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")

broken: dict[str, str] = {}
"""Why an entry point gave no verb, by its name."""


@functools.cache
def installed_verbs() -> list[Verb[Any]]:
    """Loaded at first need, so that no package slows the start of a mount or can stop it."""
    from importlib.metadata import entry_points

    verbs = []
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value)):
        try:
            verb = entry.load()
            if not (isinstance(verb, Verb) and issubclass(verb.applies_to, Content)):
                raise TypeError("it is no arrayfs.Verb")
            if verb.name != entry.name or not _NAME.fullmatch(verb.name):
                raise ValueError("the verb and its entry point must have the same plain name")
            verbs.append(verb)
        except (Exception, SystemExit) as error:
            broken[entry.name] = f"its plugin {entry.value} cannot be loaded: {error!r}"
            log.warning("the view %s is left out: %s", entry.name, broken[entry.name])
    return verbs
