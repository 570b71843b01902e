"""A plain script: ask once, print the answer."""

import snaffle


def greet(name: str) -> str:
    """Greet someone by name."""
    return f"Hello, {name}!"


print(snaffle.ask("Use the greet tool to greet Ada.", tools=[greet]).text)
