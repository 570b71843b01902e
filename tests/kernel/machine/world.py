"""One real kernel beside the model, and the things that can be done to both."""

import contextlib

import trio

from snaffle.kernel import (
    ConfigError,
    Failure,
    NotReady,
    PluginError,
    State,
    StateChanged,
    Stuck,
    Unloaded,
    open_kernel,
)
from tests.kernel.machine.model import A, Node, at_rest
from tests.kernel.machine.rows import Rows
from tests.kernel.machine.subject import (
    TIMEOUT,
    Asked,
    Boom,
    Config,
    Gathered,
    Guarded,
    Passed,
    Told,
    Trail,
    plugin_for,
)

WAITING, STARTING, ACTIVE, DRAINING, STOPPING, FAILED, REMOVED = State
MOVES = {
    REMOVED: {WAITING},
    WAITING: {STARTING, REMOVED},
    STARTING: {ACTIVE, DRAINING},
    ACTIVE: {DRAINING},
    DRAINING: {STOPPING},
    STOPPING: {WAITING, FAILED, REMOVED},
    FAILED: {WAITING, REMOVED},
}
AGES = 500
"""Virtual seconds after which everything that will ever happen has."""


class World:
    def __init__(self, nursery, broken):
        self.nursery, self.broken = nursery, broken
        self.nodes, self.runs, self.unreported, self.pending = {}, [], [], []
        self.states, self.resources = {}, 0
        self.closing, self.closed = trio.Event(), trio.Event()

    def check(self, holds, law, text):
        # Not an assertion, as the kernel would contain one that a plugin raised.
        if not holds:
            self.broken.append(f"law {law}: {text}")

    def start(self, law, action, *args):
        """Do something in the background, which must end for `law` to hold."""

        async def act():
            try:
                await action(*args)
            except Exception as error:
                self.check(False, law, f"{action.__name__} raised {error!r}")
            self.pending.remove((law, action.__name__))

        self.pending.append((law, action.__name__))
        self.nursery.start_soon(act)

    async def host(self, task_status):
        with trio.CancelScope() as self.scope, contextlib.suppress(Boom):
            async with open_kernel(timeout=TIMEOUT) as self.kernel:
                self.kernel.on(StateChanged, self.moved)
                self.kernel.on(Failure, self.reported)
                self.rows = Rows(self)
                self.kernel.provide(Rows, self.rows)
                await self.rows.apply()
                task_status.started()
                try:
                    await self.closing.wait()
                finally:
                    self.check(self.closing.is_set() or self.scope.cancel_called, 8, "the host was stopped")
                    for node in self.nodes.values():
                        node.ask_to_go()
                if self.ending == "raise":
                    raise Boom
        self.check(all(run.ended for run in self.runs), 16, "the kernel closed before its plugins had")
        self.closed.set()

    async def close(self, ending):
        self.ending = ending
        self.scope.cancel() if ending == "cancel" else self.closing.set()
        await self.compare()
        self.check(self.closed.is_set(), 16, "the kernel did not close")

    def mount(self, spec, parent, mounter):
        name, above = f"p{len(self.nodes)}.", parent and parent.node
        realm = name if spec.isolates else above and above.realm
        node = self.nodes[name] = Node(
            name, spec, parent, realm, (*(above.place if above else ()), len(self.nodes))
        )
        return node, mounter(plugin_for(self, node, spec), Config(), name=name, isolate=[A] * spec.isolates)

    def holder(self, slot):
        """Return the run whose registration is in `slot`, visible or not."""
        for run in self.runs:
            holds = run.token and not (run.token.withdrawn or run.stopping)
            if holds and run.node.slot(run.spec.provides) == slot:
                return run
        return None

    def listeners(self):
        return sorted(
            (run for run in self.runs if run.listening and not run.closed), key=lambda r: r.node.place
        )

    def reported(self, failure):
        error = failure.error
        if error in self.unreported:
            self.unreported.remove(error)
        else:
            expected = isinstance(error, Stuck) or "both provide" in str(error)
            self.check(expected, 9, f"{failure.plugin} reported {error!r} in its {failure.during}")

    def moved(self, event):
        if not (node := self.nodes.get(event.plugin.name)):
            return
        node.plugin, run, before = event.plugin, node.run, self.states.get(node, REMOVED)
        self.check(event.state in MOVES[before], 4, f"{node.name} went from {before} to {event.state}")
        self.states[node] = event.state
        if event.state is DRAINING:
            self.check(self.has_cause_to_stop(run), 5, f"{node.name} was stopped for no reason")
            run.stopping, run.stopped_at = True, trio.current_time()
            run.stopped_in_setup = before is STARTING
        elif event.state is STOPPING:
            run.closed_at = trio.current_time()
        elif before is STOPPING:
            self.check(not run.owed, 7, f"{node.name} never ran its cleanups {run.owed}")
            run.ended, node.run = True, None

    def has_cause_to_stop(self, run):
        rival = run.spec.optional and not run.optional and self.holder(run.node.slot(run.spec.optional))
        return (
            run.faulted
            or run.requests != run.node.requests
            or any(support.stopping for support in run.supports)
            or any(token.withdrawn for token in run.uses)
            or (rival and rival.ready and not rival.rests_on(run))
        )

    async def load(self, spec):
        if self.ending_now():
            return
        node, loading = self.mount(spec, None, self.kernel.load)
        try:
            await loading
        except (Boom, PluginError):
            self.check(node.failed, 8, f"loading {node.name} raised, though it had not failed")
            node.ask_to_go()

    def ending_now(self):
        return self.closing.is_set() or self.scope.cancel_called

    async def unload(self, node, patience=AGES * 2):
        run = node.run
        doomed = [other for other in self.runs if run and other.rests_on(run) and not other.ended]
        node.ask_to_go()
        with trio.move_on_after(patience):
            try:
                await node.plugin.unload()
            except Stuck as stuck:
                self.check("p" in str(stuck) and ": " in str(stuck), 12, f"nothing is named in: {stuck}")
            else:
                self.check(not any(other.busy for other in doomed), 12, f"{node.name} left work unnamed")
            self.check(all(other.ended for other in doomed), 14, f"unloading {node.name} returned early")

    async def reload(self, node, spec=None, setting=None):
        if self.ending_now() or (node.parent and node.parent.stopping):
            return
        node.ask_to_restart(spec or node.spec)
        target = spec and plugin_for(self, node, spec)
        with contextlib.suppress(Boom, PluginError):
            if setting is None:
                await node.plugin.reload(target)
            else:
                node.setting = setting
                await node.plugin.reload(target, Config(setting))

    async def misconfigure(self, node):
        with contextlib.suppress(ConfigError):
            await node.plugin.reload(config={"seting": 1})
            self.check(False, 18, "a wrong config was accepted")

    async def ready(self, node):
        try:
            await node.plugin.ready()
        except NotReady as error:
            state = at_rest(self.nodes.values())[0][node]
            self.check(state is WAITING, 17, f"gave up on {node.name}, which would have been {state}")
            named = any(key.__name__ in str(error) for key in node.spec.requires)
            self.check(named, 17, f"no service is named in: {error}")
        except (Boom, PluginError, Unloaded):
            self.check(node.failed or not node.mounted, 17, f"{node.name} was neither failed nor removed")

    def crash(self, run):
        async def crashing():
            with run.working("task"):
                raise run.crash()

        run.ctx.spawn(crashing)

    async def from_inside(self, run, where, target, reloading):
        """Have a plugin unload or reload itself or its provider."""

        async def errand():
            began = trio.current_time()
            if reloading:
                await self.reload(target.node)
            else:
                target.node.ask_to_go()
                await target.node.plugin.unload()
            self.check(trio.current_time() == began, 15, f"{run.node.name} waited for itself in a {where}")

        async def watched():
            began = trio.current_time()
            try:
                await errand()
            except trio.Cancelled:
                self.check(trio.current_time() == began, 15, f"{run.node.name} was stuck in a {where}")
                raise

        if run.closed:
            return
        if where == "task":
            run.ctx.spawn(watched)
        elif where == "cleanup":
            run.defer(f"errand {len(run.owed)}", watched)
        else:
            with contextlib.suppress(Unloaded):
                await self.kernel.serial(Asked(Trail(), (run, watched)))

    def emit(self):
        expected, trail = self.listeners(), Trail()
        self.kernel.emit(Told(trail))
        self.check(trail.entered == expected, 9, "an observer was skipped or out of order")

    async def dispatch(self, kind, delay, shielded):
        expected, trail, reached = self.listeners(), Trail(delay, shielded), []
        guards = [(node, node.guard) for node in self.nodes.values() if node.guard and not node.parent]

        async def last(event):
            reached.append(event)
            self.check(not any(run.closed for run in trail.inside), 13, "went on after losing a middleware")
            if kind is Passed:
                self.check(trail.entered == expected, 13, "a waterfall went on without a middleware")
            for node, guard in guards if kind is Guarded else ():
                passed = node.guard is not guard or any(run.node is node for run in trail.entered)
                self.check(passed, 21, f"a call slipped past {node.name}")
            await trio.sleep(delay)

        try:
            if kind is Gathered:
                await self.kernel.parallel(kind(trail))
            elif kind is Asked:
                await self.kernel.serial(kind(trail))
            else:
                await self.kernel.waterfall(kind(trail), last)
        except Unloaded:
            self.check(kind is Guarded or any(run.closed for run in expected), 13, "nothing was unloaded")
        except NotReady:
            self.check(kind is Guarded and not trail.entered, 21, "an event without a gate was refused")
        else:
            self.check(not trail.cancelled, 13, "a listener was cancelled, and its caller was not told")
        self.check(len(reached) <= 1, 13, "a waterfall was retried")

    async def try_the_gate(self):
        await trio.sleep(AGES / 2)
        if not self.closed.is_set():
            self.start(21, self.dispatch, Guarded, 0, False)

    async def compare(self):
        """Let everything end, and hold the kernel against the model."""
        self.nursery.start_soon(self.try_the_gate)
        await trio.sleep(AGES)
        states, providers = at_rest(self.nodes.values())
        live = [run for run in self.runs if not run.ended]
        for node, state in states.items():
            self.check(node.plugin.state is state, 4, f"{node.name} is {node.plugin.state}, not {state}")
        for run in live:
            node = run.node
            self.check(
                (run.spec, run.config.setting) == (node.spec, node.setting), 4, f"{node.name} is stale"
            )
            stale = any(token.withdrawn or token.run.stopping for token in run.uses)
            self.check(not stale, 5, f"{node.name} kept a service that has gone")
            offered = run.spec.optional and providers.get(node.slot(run.spec.optional))
            if offered and offered.run and not offered.run.rests_on(run):
                self.check(run.optional is offered.run.token, 5, f"{node.name} lacks its optional service")
        self.check(not any(run.busy for run in self.runs if run.ended), 12, "work outlived its plugin")
        self.check(not self.unreported, 9, f"never reported: {self.unreported}")
        hanging = sum(state is STARTING for state in states.values())
        for law, name in self.pending:
            self.check(hanging and name in ("load", "reload", "ready"), law, f"{name} never returned")
        holding = sum("resource" in run.owed for run in live)
        self.check(self.resources == holding, 10, f"{self.resources} resources are open, not {holding}")
        if not self.closed.is_set():
            specs = [node.spec for node in self.nodes.values() if node.mounted]
            source, user = (id in self.rows.in_force for id in ("source", "user"))
            expected = {
                "plugins": len(specs) + 1 + source + user,
                "services": sum(run.token is not None for run in live) + 1 + source,
                "needs": sum(len({*s.requires, s.optional} - {None}) for s in specs) + source + 2 * user,
                "listeners": 2 + sum(4 + run.spec.policy for run in live),
                "tasks": hanging + holding + sum(run.spec.task is not None for run in live),
            }
        else:
            expected = dict.fromkeys(self.kernel.statistics(), 0)
        self.check(self.kernel.statistics() == expected, 1, f"{self.kernel.statistics()} is not {expected}")
