"""Law 18, and the tree's share of laws 17 and 21."""

import contextlib
import cProfile
import time

import pytest
import trio
import trio.testing

from snaffle.kernel import ConfigError, NotReady, Stuck, open_kernel
from snaffle.kernel.tree import Changed, ChangeFailed, Tree
from tests.kernel.tree.conftest import Permit, Ping

PROVIDE = "ctx.provide(probe.Clock, ctx.name)"
DENY = "await trio.sleep(1); ctx.on(probe.Permit, lambda _: 'denied')"
LISTEN = "ctx.on(probe.Ping, lambda ping: ping.heard.append(ctx.name))"


async def test_law_18_only_the_difference_is_applied(project):
    for name in "abcd":
        project.plugin(f"{name}.py", parameters="config: dict")
    project.rows(*"abc", extra="- {id: b, config: {n: 1}}")
    async with project.open() as tree:
        events = []
        project.kernel.on(Changed, events.append)
        project.news()
        await tree.apply()
        assert project.news() == events == []
        project.rows(*"abd", extra="- {id: b, config: {n: true}}")
        await tree.apply()
        assert sorted(project.news()) == ["+b", "+d", "-b", "-c"]
        assert events == [Changed(added=("d",), reloaded=("b",), removed=("c",))]


@pytest.mark.parametrize(
    "source",
    [
        "def apply(:",
        "import nowhere",
        "x = 1",
        "def apply(what): ...",
        "def apply(): ...",
        "raise SystemExit",
    ],
)
async def test_law_18_a_change_is_validated_before_anything_is_unloaded(project, source):
    project.plugin("a.py")
    project.plugin("b.py", parameters="config: dict")
    project.rows("a", "b", extra="- {id: b, config: {n: 1}}")
    async with project.open() as tree:
        project.news()
        project.plugin("a.py", "'changed'")
        project.write("b.py", source)
        with pytest.raises(Exception) as caught:
            await tree.apply()
        assert project.news() == []
        assert tree.failure == ChangeFailed(caught.value)
        assert tree.edited() == {}


@pytest.mark.parametrize(
    ("body", "parameters", "error"),
    [
        ("1 / 0", "", ZeroDivisionError),
        ("ctx.plugin(lambda: 1 / 0)", "", ZeroDivisionError),
        ("await trio.sleep_forever()", "", Stuck),
        ("pass", "ping: probe.Ping", NotReady),
        ("pass", "", NotReady),  # It no longer provides what `user` needs.
        ("ctx.provide(probe.Clock, None)", "", AttributeError),  # It starts, but `user` fails on it.
    ],
)
async def test_law_18_a_failed_change_is_rolled_back(project, autojump_clock, body, parameters, error):
    project.plugin("clock.py", PROVIDE)
    project.plugin("user.py", "clock.upper()", "clock: probe.Clock")
    project.plugin("gone.py", LISTEN)
    project.plugin("new.py", LISTEN)
    project.rows("clock", "user", "gone")
    async with project.open() as tree:
        before = tree.rows, tree.plugins, project.kernel.statistics()
        project.plugin("clock.py", body, parameters)
        project.rows("clock", "user", "new")
        with pytest.raises(error):
            await tree.apply()
        assert (tree.rows, tree.plugins, project.kernel.statistics()) == before
        assert all(plugin.active for plugin in tree.plugins.values())
        project.plugin("clock.py", PROVIDE)
        await tree.apply()
        assert (list(tree.plugins), tree.failure) == (["clock", "user", "new"], None)


async def test_law_18_a_change_ends_although_another_plugins_setup_does_not(project, autojump_clock):
    project.plugin("a.py")
    project.rows("a")
    async with project.open() as tree:
        project.kernel.plugin(trio.sleep_forever)
        project.plugin("a.py", parameters="clock: probe.Clock")
        with pytest.raises(NotReady, match="a waits for Clock"):
            await tree.apply()
        assert tree.plugins["a"].active


async def test_law_18_changes_apply_one_at_a_time_and_outlive_their_callers(project, autojump_clock):
    project.plugin("a.py", "await trio.sleep(1); probe.log.append('up')")
    project.rows("a")
    async with project.open() as tree:
        project.news()
        with trio.move_on_after(0.5):
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(tree.reload, "a")
        await tree.settled()
        assert project.news() == ["-a", "+a", "up"] * 3


async def test_a_plugin_can_ask_for_the_change_that_restarts_it(project):
    project.plugin("a.py", "if len(probe.log) == 1: ctx.spawn(tree.reload, 'a')", "tree: Tree", top=TREE)
    project.rows("a")
    async with open_kernel() as kernel:
        kernel.provide(Tree, tree := Tree(kernel, [], [project.patch]))
        await tree.apply()
        await trio.testing.wait_all_tasks_blocked()
        assert project.log == ["+a", "-a", "+a"]
        assert tree.plugins["a"].active


TREE = "from snaffle.kernel.tree import Tree"


async def test_closing_the_kernel_in_mid_change_unloads_everything(project, autojump_clock):
    project.plugin("a.py", "await trio.sleep(10)")
    project.rows("a")
    async with project.open() as tree:
        with trio.move_on_after(1):
            await tree.reload("a")
    assert project.log == ["+a", "-a"] * 2


async def test_a_failed_boot_names_the_row_and_leaves_nothing(project):
    project.plugin("a.py")
    project.plugin("b.py", "1 / 0")
    project.rows("a", "b")
    async with open_kernel() as kernel:
        with pytest.raises(ZeroDivisionError) as caught:
            await Tree(kernel, [], [project.patch]).apply()
        assert caught.value.__notes__ == [f'In the row "b" ({project.patch}:3).']
        assert kernel.plugins() == []


async def test_two_rows_can_trade_a_service(project):
    project.plugin("a.py", PROVIDE)
    project.plugin("b.py")
    project.rows("b", "a")
    async with project.open() as tree:
        project.plugin("a.py")
        project.plugin("b.py", PROVIDE)
        await tree.apply()
        assert project.kernel.get(project.probe.Clock) == "b"


async def test_law_17_ready_names_a_missing_service_or_a_cycle(project):
    top = "from probe import Clock, Ping"
    project.plugin("a.py", "ctx.provide(Clock, 1)", "ping: Ping", top)
    project.plugin("b.py", "ctx.provide(Ping, 1)", "clock: Clock", top)
    project.rows("a")
    assert await project.error() == "patch.yml:2: a waits for Ping, which no active plugin provides."
    project.rows("a", "b")
    assert (await project.error()).endswith("dependency cycle: a -> b -> a.")


async def test_listeners_keep_the_order_of_a_fresh_boot(project):
    def heard():
        kernel.emit(ping := Ping([]))
        return "".join(ping.heard)

    for name in "abc":
        project.plugin(f"{name}.py", LISTEN)
    project.rows(*"bc")
    async with project.open() as tree:
        kernel = project.kernel
        await kernel.load(tree.plugins["b"].target, name="H")
        for ids in ("abc", "cab", "cb"):
            project.rows(*ids)
            await tree.reload("c")
            assert heard() == f"{ids}H"
        project.plugin("a.py", "1 / 0")
        project.rows(*"bac")
        with pytest.raises(ZeroDivisionError):
            await tree.reload("c")
        assert heard() == "cbH"


@pytest.mark.parametrize("successor", [DENY + "  # New.", "await trio.sleep(1); 1 / 0", "waits", "renamed"])
async def test_law_21_no_call_slips_through_while_a_policy_is_swapped(project, autojump_clock, successor):
    project.plugin("policy.py", DENY)
    project.rows("policy")
    answers = []

    async def ask():
        answers.append(await project.kernel.serial(Permit()))

    async def pester(nursery):
        while True:  # In every turn of the scheduler at first, and then through the setups.
            nursery.start_soon(ask)
            await trio.sleep(0 if len(nursery.child_tasks) + len(answers) < 100 else 0.25)

    async with project.open() as tree, trio.open_nursery() as nursery:
        if successor == "renamed":
            project.plugin("other.py", DENY)
            project.rows("other")
        else:
            project.plugin(
                "policy.py", *(("pass", "c: probe.Clock") if successor == "waits" else [successor])
            )
        nursery.start_soon(pester, nursery)
        with contextlib.suppress(ZeroDivisionError, NotReady):
            await tree.apply()
        await trio.sleep(1)
        nursery.cancel_scope.cancel()
    assert len(answers) > 50
    assert set(answers) == {"denied"}


@pytest.mark.parametrize("grouped", [False, True])
async def test_law_21_a_policy_that_cannot_be_put_back_stays_shut(project, autojump_clock, grouped):
    project.plugin("policy.py", f"assert probe.log == ['+policy']; {DENY}")
    project.plugin("broken.py", "1 / 0")
    row = "{id: policy, name: ./policy.py}"
    project.write("patch.yml", f"- insert: [{f'{{id: group, rows: [{row}]}}' if grouped else row}]")
    async with project.open() as tree:
        project.rows("broken")
        with pytest.raises(ZeroDivisionError):
            await tree.apply()
        with pytest.raises(NotReady, match="policy has failed"):
            await project.kernel.serial(Permit())


async def test_a_reload_does_little_for_the_other_rows(project, monkeypatch):
    monkeypatch.setattr("snaffle.kernel.tree.sources.is_settled", bool)

    async def calls_to_reload_among(count):
        ids = [f"p{number}" for number in range(count)]
        for id in ids:
            project.plugin(f"{id}.py")
        project.rows(*ids)
        async with project.open() as tree:
            await tree.apply()
            project.news()
            with cProfile.Profile() as profile:
                await tree.reload("p0")
            assert project.news() == ["-p0", "+p0"]
        return sum(entry.callcount for entry in profile.getstats())

    few = await calls_to_reload_among(10)
    assert (await calls_to_reload_among(60) - few) / 50 < 35  # Finding a row's code takes over 300.


async def test_a_second_save_within_one_tick_of_the_clock_is_seen(project, monkeypatch):
    stopped_clock = time.time_ns() + 10**12
    monkeypatch.setattr("snaffle.kernel.tree.files.stamp", lambda path: (stopped_clock,) * 4)
    project.rows("a")
    project.plugin("a.py")
    async with project.open() as tree:
        for version in "12":
            project.plugin("a.py", f"probe.log.append({version})")
            await tree.apply()
            await tree.apply()
            assert project.news()[-1] == int(version)


async def test_a_variable_is_read_again_although_its_patch_is_as_it_was(project, monkeypatch):
    project.plugin("a.py", "probe.log.append(config['n'])", "config")
    project.write("patch.yml", "- insert: [{id: a, name: ./a.py, config: {n: '${N}'}}]")
    monkeypatch.setenv("N", "1")
    async with project.open() as tree:
        monkeypatch.setenv("N", "2")
        await tree.apply()
        assert project.news() == ["+a", "1", "-a", "+a", "2"]


async def test_reloading_revives_a_crashed_row(project):
    project.plugin("a.py")
    project.rows("a")
    async with project.open() as tree:
        tree.plugins["a"].ctx.fail(OSError(), "task")
        await tree.apply()
        assert tree.plugins["a"].state == "failed"
        await tree.reload("a")
        assert tree.plugins["a"].active
        with pytest.raises(ConfigError, match='No enabled row has the id "z"'):
            await tree.reload("z")


GROUPS = """
    - insert:
        - {id: outer, name: ./clock.py}
        - id: left
          isolate: [Clock]
          rows:
            - {id: left-user, name: ./user.py}
            - {id: left-clock, name: ./clock.py}
        - id: right
          rows:
            - {id: right-user, name: ./user.py}
"""


async def test_groups_and_isolate(project):
    project.plugin("clock.py", PROVIDE)
    project.plugin("user.py", "probe.log.append((ctx.name, clock))", "clock: probe.Clock")

    async def after(extra):
        project.write("patch.yml", GROUPS + extra)
        await tree.apply()
        return project.news()

    project.write("patch.yml", GROUPS)
    async with project.open() as tree:
        assert {("left-user", "left-clock"), ("right-user", "outer")} <= set(project.news())
        own = "    - {id: right, isolate: [Clock], insert: [{id: right-clock, name: ./clock.py}]}"
        assert await after(own) == [
            "-right-user",
            "+right-clock",
            "+right-user",
            ("right-user", "right-clock"),
        ]
        assert sorted(await after(own + "\n    - {id: left, disabled: true}")) == [
            "-left-clock",
            "-left-user",
        ]
        assert {plugin.name for plugin in project.kernel.plugins()} == set(tree.plugins)
        assert list(tree.plugins) == ["outer", "right", "right-user", "right-clock"]


async def test_a_new_row_with_a_slow_setup_does_not_shut_a_gate(project, autojump_clock):
    project.plugin("policy.py", DENY)
    project.write("slow.py", "import trio\nasync def apply(): await trio.sleep(50)")
    project.rows("policy")
    async with project.open() as tree, trio.open_nursery() as nursery:
        project.rows("policy", "slow")
        nursery.start_soon(tree.apply)
        await trio.sleep(1)
        with trio.fail_after(1):
            assert await project.kernel.serial(Permit()) == "denied"
