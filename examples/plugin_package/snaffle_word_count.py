"""A plugin that is installed, and that a patch names by its entry point.

pip install ./examples/plugin_package
snaffle tools --patch examples/plugin_package/patch.yml
"""

from snaffle import Tools, tool


@tool
async def count_words(text: str) -> int:
    """Count the words in a text.

    Args:
        text: Words with white space between them.
    """
    return len(text.split())


def apply(tools: Tools) -> None:
    tools.register(count_words)
