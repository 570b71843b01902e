"""Heavy parts are optional. Using one that is not installed gives the command that installs it."""

from importlib.util import find_spec

from snaffle.kernel import ConfigError


def install_step(extra: str) -> str:
    """Return the words that tell a user how to get an extra."""
    return f'install the "{extra}" extra, with: pip install ".[{extra}]" in your clone of Snaffle'


def require(extra: str, *modules: str) -> None:
    """Raise unless these top-level modules can be imported."""
    for module in modules:
        if find_spec(module) is None:
            raise ConfigError(f"This needs the {module} package. To get it, {install_step(extra)}.")
