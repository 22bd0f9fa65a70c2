"""Follows the commands that piste's messages name."""

import re
import shlex

from .home import Home


def follow(home: Home, message: str, verb: str, *more: str) -> None:
    """Runs the first `piste VERB ...` of the message, as it stands there."""
    found = re.search(rf"piste {verb}(?: \w+=(?:'[^']*'|[^\s,;]*[^\s,;.]))+", message)
    if found is None:
        raise AssertionError(f"no 'piste {verb}' in: {message}")
    home.run(*shlex.split(found[0]), *more)
