from snaffle import Tools, tool


@tool
async def greet(name: str) -> str:
    """Greet someone by name.

    Args:
        name: The name to greet.
    """
    return f"Hello, {name}!"


def apply(tools: Tools) -> None:
    tools.register(greet)
