"""The model reads a command's output as a terminal would show it, and masked after that too."""

import pytest

from snaffle.plugins.workspace.bash.transcript import Transcript
from snaffle.support.masking import MaskedStream, Masker

BAR = "".join(f"\r{n:4}/3000" for n in range(3001))


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        (f"{BAR}\n\x1b[31mWRONG\x1b[0m\n{BAR}\n", "3000/3000\nWRONG\n3000/3000\n"),
        ("open/\x1b[01;31m\x1b[Ksesame\x1b[m\x1b[K now\n", "[secret] now\n"),
        ("....//sesame\ropen\n", "open//sesame\n"),
        ("..../sesame\ropen\n", "[secret]\n"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("size", [3, 65536])
def test_output_is_redrawn_and_then_masked(output, shown, size):
    reported = []
    transcript = Transcript(reported.append, MaskedStream(lambda: Masker(["open/sesame"])))
    for at in range(0, len(output), size):
        transcript.feed(output[at : at + size].encode())
    assert transcript.text() == shown
    assert "[31m" not in "".join(reported)
