"""The generated plugins. Each run watches, from the inside, what the kernel does to it."""

import contextlib
import contextvars
import inspect

import attrs
import trio

from snaffle.kernel import Context, Emit, Parallel, PluginError, Serial, Unloaded, Waterfall

TIMEOUT = 5
STUBBORN = 30
HOLDER = contextvars.ContextVar("holder")


class Boom(Exception):
    pass


@attrs.frozen
class Config:
    setting: int = 0


@attrs.define(eq=False)
class Trail:
    """What became of one dispatch."""

    delay: float = 0
    shielded: bool = False
    entered: list = attrs.Factory(list)
    inside: list = attrs.Factory(list)
    cancelled: bool = False


@attrs.frozen
class Told(Emit):
    trail: Trail


@attrs.frozen
class Gathered(Parallel):
    trail: Trail


@attrs.frozen
class Asked(Serial[object]):
    trail: Trail
    errand: tuple = (None, None)


@attrs.frozen
class Passed(Waterfall[object]):
    trail: Trail


@attrs.frozen
class Guarded(Waterfall[object], gate="policy"):
    trail: Trail


@attrs.define(eq=False)
class Token:
    """One registration of a service."""

    run: "Run"
    withdrawn: bool = False


def plugin_for(world, node, spec):
    def apply(ctx, config, **services):
        run = Run(world, node, spec, ctx, config, services)
        return run.set_up() if spec.setup in ("sync", "raises") else run.set_up_slowly()

    hints = {"ctx": Context, "config": Config, **{key.__name__: key for key in spec.requires}}
    if spec.optional:
        hints["optional"] = spec.optional | None
    kind = inspect.Parameter.KEYWORD_ONLY
    apply.__signature__ = inspect.Signature(
        [inspect.Parameter(n, kind, annotation=h) for n, h in hints.items()]
    )
    return apply


class Run:
    """One setup of a plugin, up to the end of its cleanup."""

    def __init__(self, world, node, spec, ctx, config, services):
        self.world, self.node, self.spec, self.ctx, self.config = world, node, spec, ctx, config
        self.check = lambda holds, law, text: world.check(holds, law, f"{node.name}: {text}")
        self.check(node.run is None, 4, "set up while its last run was still going")
        self.check(len(world.runs) < 1000, 5, "restarts without end")
        node.run, self.requests = self, node.requests
        world.runs.append(self)
        self.optional = services.get("optional")
        self.uses = [token for token in services.values() if token]
        self.supports = [token.run for token in self.uses] + ([node.parent] if node.parent else [])
        self.token = self.closed_at = self.cleaning_since = None
        self.listening = self.ready = self.faulted = self.stopping = self.ended = False
        self.crashed = self.stopped_in_setup = False
        self.nursery = None
        self.owed, self.busy = [], []
        if len(world.runs) > 1000:
            raise self.crash()

    @property
    def closed(self):
        return self.closed_at is not None

    def rests_on(self, other):
        return self is other or any(support.rests_on(other) for support in self.supports)

    def boom(self):
        self.world.unreported.append(error := Boom(self.node.name))
        return error

    def crash(self, error=None):
        self.crashed = True
        if not self.stopping:
            self.faulted = self.node.failed = True
        return error or self.boom()

    @contextlib.contextmanager
    def working(self, label):
        self.busy.append(label)
        try:
            yield
        finally:
            self.busy.remove(label)

    def set_up(self):
        self.begin()
        if self.spec.setup == "raises":
            raise self.crash()
        self.ready = True

    async def set_up_slowly(self):
        with self.working("setup"):
            self.begin()
            await self.ctx.effect(self.resource())
            self.owed.append("resource")
            match self.spec.setup:
                case "slow" | "raises late":
                    await trio.sleep(1)
                    self.check(
                        not self.stopping or self.stopped_at == trio.current_time(), 10, "setup went on"
                    )
                case "shielded":
                    with trio.CancelScope(shield=True):
                        await trio.sleep(1)
                case "hangs":
                    await trio.sleep_forever()
            self.defer("late", lambda: None)
            if self.spec.setup == "raises late":
                raise self.crash()
            self.ready = True

    def begin(self):
        ctx, spec = self.ctx, self.spec
        for token in self.uses:
            self.check(token.run.ready, 2, "given a service whose provider's setup had not ended")
            self.check(not token.run.stopping, 2, "set up on a provider that is stopping")
        self.defer("first", self.probe)
        ctx.on(Told, self.observe)
        ctx.on(Gathered, self.answer)
        ctx.on(Asked, self.answer)
        ctx.on(Passed, self.wrap)
        if spec.policy:
            ctx.on(Guarded, self.wrap)
            self.node.guard = self.node.guard or (object() if self.node.wanted else None)
        self.listening = True
        self.defer("own", self.clean if spec.cleanup in ("sync", "raises") else self.clean_slowly)
        if spec.task:
            ctx.spawn(self.serve)
        if spec.child:
            self.world.mount(spec.child, self, ctx.plugin)
        if spec.provides:
            self.provide()

    def provide(self):
        key = self.spec.provides
        rival = self.world.holder(self.node.slot(key))
        try:
            self.provision = self.ctx.provide(key, token := Token(self))
        except PluginError as error:
            both = rival and rival.node.name in str(error) and self.node.name in str(error)
            self.check(both, 3, f"wrongly refused: {error}")
            raise self.crash(error) from None
        self.check(not rival, 3, "became a second provider")
        self.token = token

    def swap(self):
        self.token.withdrawn = True
        self.provision.undo()
        self.provide()

    @contextlib.asynccontextmanager
    async def resource(self):
        async with trio.open_nursery():
            self.world.resources += 1
            token, error = HOLDER.set(self), None
            try:
                yield
            except Exception as raised:
                error = raised
            self.check(HOLDER.get(None) is self, 23, "an effect was left in another context")
            HOLDER.reset(token)
            if self.faulted or not self.ready:
                self.check(error is not None, 23, "an effect was left as if all had gone well")
            elif not (self.crashed or self.stopped_in_setup):
                self.check(error is None, 23, f"an effect was left with {error!r} for no reason")
            with self.cleaning("resource") if "resource" in self.owed else contextlib.nullcontext():
                await trio.lowlevel.checkpoint()
            self.world.resources -= 1

    async def serve(self):
        self.nursery = trio.lowlevel.current_task().parent_nursery
        others = [run.nursery for run in self.world.runs if run is not self]
        self.check(self.nursery not in others, 22, "shares its nursery")
        with self.working("task"):
            try:
                await trio.sleep_forever()
            finally:
                self.check(self.nursery.cancel_scope.cancel_called, 22, "its nursery was not cancelled")
                self.check_alone("its task was cancelled")
                with trio.CancelScope(shield=True):
                    await trio.sleep({"prompt": 0, "slow": 1, "stubborn": STUBBORN}[self.spec.task])

    def defer(self, label, action):
        def now():
            with self.cleaning(label):
                action()

        async def slowly():
            with self.cleaning(label):
                await action()

        self.owed.append(label)
        self.ctx.defer(slowly if inspect.iscoroutinefunction(action) else now)

    @contextlib.contextmanager
    def cleaning(self, label):
        now = trio.current_time()
        self.check(self.closed, 11, "cleaning up while still open to calls")
        self.check(self.owed[-1:] == [label], 7, f"ran cleanup {label} when it owed {self.owed}")
        # A cleanup is cancelled after one timeout, and left behind only after a second.
        self.check(self.cleaning_since is None or now >= self.cleaning_since + 2 * TIMEOUT, 7, "two at once")
        if set(self.busy) - {"cleanup"}:
            self.check(self.closed and now >= self.closed_at + TIMEOUT, 12, f"cleaning up under {self.busy}")
        self.check_alone("it began to clean up")
        self.owed = [other for other in self.owed if other != label]
        self.cleaning_since = now
        try:
            with self.working("cleanup"):
                yield
        finally:
            if self.cleaning_since == now:
                self.cleaning_since = None

    def check_alone(self, when):
        for other in self.world.runs:
            if self in other.supports:
                self.check(other.ended, 6, f"{when} before {other.node.name} had finished")

    def clean(self):
        if self.spec.cleanup == "raises":
            raise self.boom()

    async def clean_slowly(self):
        began = trio.current_time()
        if self.spec.cleanup == "stubborn":
            with trio.CancelScope(shield=True):
                return await trio.sleep(STUBBORN)
        try:
            await trio.sleep(1000 if self.spec.cleanup == "hangs" else 1)
        except trio.Cancelled:
            self.check(
                trio.current_time() == began + TIMEOUT, 7, "a cleanup was not cancelled at its deadline"
            )
            raise
        if self.spec.cleanup == "raises late":
            raise self.boom()

    def probe(self):
        ctx = self.ctx
        for support in self.supports:
            self.check(not support.ctx.closed, 6, f"could not use {support.node.name} while cleaning up")
        for attempt in (
            lambda: ctx.on(Told, self.observe),
            lambda: ctx.provide(Run, self),
            lambda: ctx.spawn(trio.sleep, 0),
            lambda: ctx.defer(lambda: None),
            lambda: ctx.plugin(_nothing),
        ):
            with contextlib.suppress(Unloaded):
                attempt()
                self.check(False, 11, "registered something while unloading")

    def observe(self, event):
        self.check(not self.closed, 11, "an observer was called after it closed")
        event.trail.entered.append(self)
        if self.spec.cleanup == "raises":
            raise self.boom()

    @contextlib.contextmanager
    def handling(self, trail):
        trail.entered.append(self)
        trail.inside.append(self)
        try:
            with self.working("call"):
                yield
        except trio.Cancelled:
            trail.cancelled = True
            raise
        finally:
            trail.inside.remove(self)

    async def pause(self, trail):
        self.check(not self.closed, 11, "a call came in after it closed")
        with trio.CancelScope(shield=trail.shielded):
            await trio.sleep(trail.delay)
        in_time = trail.shielded or not self.closed or self.closed_at == trio.current_time()
        self.check(in_time, 13, "a call was not cancelled")

    async def answer(self, event):
        with self.handling(event.trail):
            if isinstance(event, Asked) and event.errand[0] is self:
                await event.errand[1]()
            else:
                await self.pause(event.trail)

    async def wrap(self, event, next):
        with self.handling(event.trail):
            await self.pause(event.trail)
            return await next(event)


def _nothing():
    pass
