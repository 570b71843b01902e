import attrs

from snaffle import Tools, tool


@attrs.frozen
class Config:
    greeting: str = "Hello"


def apply(tools: Tools, config: Config) -> None:
    @tool
    async def greet(name: str) -> str:
        """Greet someone by name.

        Args:
            name: The name to greet.
        """
        return f"{config.greeting}, {name}!"

    tools.register(greet)
