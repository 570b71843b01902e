"""How a tool puts a question to the user, whichever front end they are at."""

import attrs

from snaffle.kernel import Serial
from snaffle.services.tools import Call


@attrs.frozen
class Question(Serial[str], name="user/question"):
    """A listener that can reach the user for this call returns their answer. Any other returns None."""

    call: Call
    text: str
    options: tuple[str, ...] = ()
    """Suggestions. The user may answer something else."""
