"""The default loop and prompt, and the examples that replace them, pass their contracts."""

from pathlib import Path

import pytest

from snaffle.testing import LoopContract, PromptContract

EXAMPLES = Path(__file__).parents[2] / "examples"


class TestLoops(LoopContract):
    @pytest.fixture(
        params=["snaffle.plugins.core.loop", EXAMPLES / "plan_then_act/plan_then_act.py"],
        ids=["default", "example"],
    )
    def plugin(self, request):
        return request.param


class TestPrompts(PromptContract):
    @pytest.fixture(
        params=["snaffle.plugins.core.prompt", EXAMPLES / "tagged_prompt/tagged_prompt.py"],
        ids=["default", "example"],
    )
    def plugin(self, request):
        return request.param
