"""The reference model: what each plugin was last asked to be, and so the state it must come to rest in."""

import attrs
from hypothesis import strategies as st

from snaffle.kernel import State

KEYS = [type(name, (), {}) for name in "ABC"]
A, B, C = KEYS

# A repeat makes a choice more likely. Examples shrink towards the first of each.
CHOICES = {
    "provides": [None, A, A, B, B, C],
    "requires": [(), (), (), (A,), (A,), (B,), (C,), (A, B)],
    "optional": [None, None, None, None, None, A, B, C],
    "setup": ["sync"] * 5 + ["async", "async", "slow", "slow", "shielded", "raises", "raises late", "hangs"],
    "cleanup": ["sync", "sync", "slow", "slow", "raises", "raises late", "hangs", "stubborn"],
    "task": [None, None, "prompt", "prompt", "slow", "stubborn"],
    "policy": [False, False, True],
    "isolates": [False] * 7 + [True],
}


@attrs.frozen(repr=False)
class Spec:
    """How a generated plugin behaves. What is `stubborn` outstays every deadline."""

    provides: type | None = None
    requires: tuple[type, ...] = ()
    optional: type | None = None
    setup: str = "sync"
    cleanup: str = "sync"
    task: str | None = None
    policy: bool = False
    isolates: bool = False
    child: "Spec | None" = None

    def __repr__(self):
        fields = attrs.asdict(self, recurse=False, filter=lambda field, value: value != field.default)
        text = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        return f"Spec({text})".replace(f"<class '{__name__}.", "").replace("'>", "")


def _decode(genes, child=None):
    picks = zip(CHOICES.items(), genes, strict=False)
    return Spec(**{name: options[gene % len(options)] for (name, options), gene in picks}, child=child)


# One draw for a whole plugin, as drawing costs more than running it.
specs = st.binary(min_size=17, max_size=17).map(
    lambda genes: _decode(genes, _decode(genes[9:]) if genes[8] % 4 == 3 else None)
)


@attrs.define(eq=False)
class Node:
    """One mounted plugin, through all its setups."""

    name: str
    spec: Spec
    parent: "object | None"
    """The run that mounted it."""
    realm: str | None
    """The plugin that isolates `A` for it."""
    place: tuple[int, ...]
    wanted: bool = True
    failed: bool = False
    setting: int = 0
    requests: int = 0
    guard: object = None
    """Stays the same for as long as the plugin is known to be a policy."""
    plugin: object = None
    run: object = None

    @property
    def mounted(self):
        return self.wanted and not (self.parent and self.parent.stopping)

    def slot(self, key):
        return key, self.realm if key is A else None

    def ask_to_go(self):
        self.wanted, self.guard = False, None
        self.requests += 1

    def ask_to_restart(self, spec):
        self.spec, self.wanted, self.failed = spec, True, False
        self.guard = self.guard if spec.policy else None
        self.requests += 1


def at_rest(nodes):
    """Return each node's state once nothing more will happen, and the provider of each service."""
    states = {node: State.FAILED if node.failed else State.WAITING for node in nodes if node.mounted}
    providers = {}
    while startable := [
        node
        for node, state in states.items()
        if state is State.WAITING and all(node.slot(key) in providers for key in node.spec.requires)
    ]:
        for node in startable:
            states[node] = State.STARTING if node.spec.setup == "hangs" else State.ACTIVE
            if node.spec.provides and states[node] is State.ACTIVE:
                providers[node.slot(node.spec.provides)] = node
    return {node: states.get(node, State.REMOVED) for node in nodes}, providers
