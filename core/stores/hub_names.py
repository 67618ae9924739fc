"""The parts of an `hf://` URL, for those who need no client of the Hub."""

import re

from arrayfs.core.base.errors import BadRequest

_SOURCE = re.compile(
    r"(?P<repo>(?i:hf)://(?:(?P<kind>models|datasets|spaces)/)?(?P<id>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/@]+|[^/@]+))?)(?P<rest>(?:@?/.*|@)?)",
    re.DOTALL | re.ASCII,
)


def split_repository(source: str) -> tuple[str, str]:
    """`hf://org/repo[@revision]`, and what follows it."""
    found = parse_source(source)
    return found["repo"], found["rest"]


def parse_source(source: str) -> re.Match[str]:
    if found := _SOURCE.fullmatch(source):
        return found
    raise BadRequest(f"{source}: write hf://org/repo[@revision], or hf://datasets/org/repo")
