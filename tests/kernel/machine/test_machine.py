"""Laws 1 to 18 and 21 to 23, over random graphs, faults, timings and orders of tasks.

SNAFFLE_SEQUENCES=100000 runs that many fresh sequences in place of the thousand seeded ones.
"""

import os
from collections import deque

import trio
import trio.testing
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from snaffle.testing.scheduling import seeded_scheduler
from tests.kernel.machine.model import specs
from tests.kernel.machine.rows import documents
from tests.kernel.machine.subject import Asked, Gathered, Guarded, Passed
from tests.kernel.machine.world import World

picks = st.integers(0, 11)
delays = st.sampled_from([(0, False), (1, False), (2, False), (1, True), (3, True)])
pauses = st.sampled_from([None, None, 0, 0, 0.5, 1, 1, 2, 5, "rest", "rest"])


class Stepper:
    """A trio run that moves only while it is doing something for `do`, so that rules can be sync."""

    def __init__(self):
        self.ticks, self.jobs, self.outcome = deque(), deque(), None
        trio.lowlevel.start_guest_run(
            self.serve,
            run_sync_soon_threadsafe=self.ticks.append,
            done_callback=lambda outcome: setattr(self, "outcome", outcome),
            host_uses_signal_set_wakeup_fd=True,
            clock=trio.testing.MockClock(autojump_threshold=0),
        )

    async def serve(self):
        async with trio.open_nursery() as self.nursery:
            while job := self.jobs[0]:
                await job()
                self.jobs.popleft()
                await trio.lowlevel.checkpoint()
            self.nursery.cancel_scope.cancel()

    def do(self, job):
        """Run an async function, or with None end the run."""
        self.jobs.append(job)
        while self.jobs and not self.outcome:
            assert self.ticks, "every task is blocked for good"
            self.ticks.popleft()()
        if self.outcome and not job:
            self.outcome.unwrap()


class Lifecycle(RuleBasedStateMachine):
    stepper = None

    @initialize(seed=st.integers(0, 255), graph=st.lists(specs, min_size=2, max_size=5), pause=pauses)
    def open(self, seed, graph, pause):
        self.broken, self.scheduler = [], seeded_scheduler(seed)
        self.scheduler.__enter__()
        self.stepper = Stepper()
        self.open_host(graph, pause)

    def open_host(self, graph, pause):
        async def begin():
            self.world = world = World(self.stepper.nursery, self.broken)
            await world.nursery.start(world.host)
            for spec in graph:
                world.start(8, world.load, spec)
            while not world.nodes:
                await trio.lowlevel.checkpoint()

        self.stepper.do(begin)
        self.step(pause, lambda: None)

    def step(self, pause, action):
        async def job():
            action()
            if pause == "rest":
                await self.world.compare()
            elif pause == 0:
                await trio.testing.wait_all_tasks_blocked()
            elif pause:
                await trio.sleep(pause)

        self.stepper.do(job)
        assert not self.broken, self.broken[0]

    def start(self, pause, law, action, *args):
        self.step(pause, lambda: self.world.start(law, action, *args))

    def node(self, pick):
        nodes = [node for node in self.world.nodes.values() if not (node.parent and node.parent.stopping)]
        return nodes[pick % len(nodes)]

    def with_run(self, pick, pause, action, suits=lambda run: True):
        def act():
            if runs := [run for run in self.world.listeners() if suits(run)]:
                action(runs[pick % len(runs)])

        self.step(pause, act)

    @rule(spec=specs, pause=pauses)
    def load(self, spec, pause):
        self.start(pause, 8, self.world.load, spec)

    @rule(pick=picks, patience=st.sampled_from([1000, 1000, 0, 0.5]), pause=pauses)
    def unload(self, pick, patience, pause):
        self.start(pause, 12, self.world.unload, self.node(pick), patience)

    @rule(pick=picks, pause=pauses)
    def undo(self, pick, pause):
        node = self.node(pick)
        self.step(pause, lambda: (node.ask_to_go(), node.plugin.undo()))

    @rule(pick=picks, spec=st.none() | specs, pause=pauses)
    def reload(self, pick, spec, pause):
        self.start(pause, 4, self.world.reload, self.node(pick), spec)

    @rule(pick=picks, setting=st.sampled_from([1, 2, 3, "wrong"]), pause=pauses)
    def reconfigure(self, pick, setting, pause):
        if setting == "wrong":
            self.start(pause, 18, self.world.misconfigure, self.node(pick))
        else:
            self.start(pause, 4, self.world.reload, self.node(pick), None, setting)

    @rule(document=documents, pause=pauses)
    def change_config(self, document, pause):
        self.start(pause, 18, self.world.rows.change, document)

    @rule(pick=picks, pause=pauses)
    def swap(self, pick, pause):
        self.with_run(pick, pause, lambda run: run.swap(), lambda run: run.token and not run.stopping)

    @rule(pick=picks, pause=pauses)
    def crash(self, pick, pause):
        self.with_run(pick, pause, self.world.crash)

    @rule(pick=picks, pause=pauses)
    def wait_until_ready(self, pick, pause):
        self.start(pause, 17, self.world.ready, self.node(pick))

    @rule(pick=picks, where=st.sampled_from(["handler", "task", "cleanup"]), how=picks, pause=pauses)
    def unload_from_inside(self, pick, where, how, pause):
        def act(run):
            targets = [run, *run.supports]
            self.world.start(15, self.world.from_inside, run, where, targets[how % len(targets)], how >= 8)

        self.with_run(pick, pause, act, lambda run: run.ready)

    @rule(kind=st.sampled_from([Passed, Guarded, Asked, Gathered]), delay=delays, pause=pauses)
    def dispatch(self, kind, delay, pause):
        self.step(pause, lambda: (self.world.emit(), self.world.start(13, self.world.dispatch, kind, *delay)))

    @rule(ending=st.sampled_from(["cancel", "raise"]), graph=st.lists(specs, min_size=2, max_size=4))
    def end_host(self, ending, graph):
        self.stepper.do(lambda: self.world.close(ending))
        self.open_host(graph, 1)

    def teardown(self):
        if self.stepper:
            already = len(self.broken)
            try:
                self.stepper.do(self.world.compare)
                self.stepper.do(lambda: self.world.close("return"))
                self.stepper.do(None)
            finally:
                self.scheduler.__exit__(None, None, None)
            assert already or not self.broken, self.broken[0]


def test_laws_1_to_18_and_21_to_23_hold_for_every_order_of_events():
    sequences = int(os.environ.get("SNAFFLE_SEQUENCES", 0))
    run_state_machine_as_test(
        Lifecycle,
        settings=settings(
            max_examples=sequences or 1000,
            stateful_step_count=12,
            derandomize=not sequences,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            report_multiple_bugs=False,
        ),
    )
