"""What a caller is told about names that an op does not have."""

import difflib
from collections.abc import Collection, Iterable

from lossd.protos.errors import quoted

_MOST_UNKNOWN_NAMES = 8  # of each kind, in a message


def unknown_names(kind: str, given: Iterable[str], known: Collection[str]) -> list[str]:
    strangers = sorted({name for name in given if name not in known})
    problems = []
    for name in strangers[:_MOST_UNKNOWN_NAMES]:
        close = difflib.get_close_matches(name[:64].lower(), known, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        problems.append(f"unknown {kind} {quoted(name)}; known: {', '.join(known) or 'none'}.{hint}")
    if len(strangers) > len(problems):
        problems.append(f"{len(strangers) - len(problems)} more {kind}s are unknown.")
    return problems
