"""An agent loop that has the model write a plan before any tool may run.

    snaffle run --patch examples/plan_then_act/patch.yml "Tidy this folder."

The turn that it is handed does the logging, streaming, steering and stopping, and counts the steps.
"""

from dataclasses import dataclass

from snaffle import Context, Loop, Turn

PLAN = "Before you do anything, write a short numbered plan. Call no tool yet."
ACT = "Now carry out your plan, and then give your answer."


@dataclass
class Config:
    max_steps: int = 250


@dataclass
class PlanThenAct:
    """Implements `Loop`."""

    max_steps: int

    async def run(self, turn: Turn) -> None:
        turn.agent.inject(PLAN, "plan-then-act")
        await turn.ask_model()  # Calls in this reply are not run, and the model is told so.
        turn.agent.inject(ACT, "plan-then-act")
        while calls := (await turn.ask_model()).calls:
            await turn.run_tools(calls)


def apply(ctx: Context, config: Config) -> None:
    ctx.provide(Loop, PlanThenAct(config.max_steps))
