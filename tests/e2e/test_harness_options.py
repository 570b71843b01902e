import pytest

from snaffle import ConfigError, open_harness


@pytest.mark.parametrize(("option", "value"), [("plugins", print), ("approve", True), ("on_notice", "quiet")])
async def test_an_option_of_the_wrong_kind_is_refused_at_once(option, value):
    with pytest.raises(ConfigError, match=f"{option} takes a"):
        async with open_harness(profile="minimal", **{option: value}):
            pass
