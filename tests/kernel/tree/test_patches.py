"""What a patch can say, and what happens when it says something wrong."""

import pytest

from snaffle.kernel.tree import Row

GREET = """
    import attrs, probe
    from pathlib import Path

    @attrs.frozen
    class Config:
        greeting: str = "Hello"
        times: int = 1
        log: Path | None = None
        headers: dict[str, str] = {}

    def apply(config: Config):
        probe.log.append(config)
"""
INSERT = "- insert:\n    - id: greet\n      name: ./greet.py\n"


@pytest.fixture(autouse=True)
def greet(project):
    project.write("greet.py", GREET)


async def test_layers_merge_key_by_key_and_remember_their_origin(project):
    profile = [Row("greet", str(project.folder / "greet.py"), {"times": 2, "headers": {"a": "profile"}})]
    project.write("home/patch.yml", "- id: greet\n  config: {greeting: Hi, log: a.log, headers: {b: home}}")
    project.write("patch.yml", "- id: greet\n  config:\n    greeting: Hey\n    headers:\n      c: patch")
    async with project.open(
        profile, overrides=[{"id": "greet", "config": {"headers": {"d": "${x}"}}}]
    ) as tree:
        [config], [row] = project.log, tree.rows
    assert (config.greeting, config.times, config.log) == ("Hey", 2, project.home.with_name("a.log"))
    assert config.headers == {"a": "profile", "b": "home", "c": "patch", "d": "${x}"}
    origins = [str(row.origin.at("config", "headers", key)) for key in "abcd"]
    assert origins == ["profile", f"{project.home}:2", f"{project.patch}:5", "options"]
    assert tree.user_rows() == []


async def test_a_new_name_starts_from_an_empty_config_and_the_same_name_does_not(project):
    project.write("other.py", GREET)
    base = INSERT + "      config: {times: 3}\n- id: greet\n"
    for name, times in (("other", 1), ("greet", 3)):
        project.write("patch.yml", f"{base}  name: ./{name}.py")
        async with project.open() as tree:
            assert project.news()[0].times == times
            assert [row.id for row in tree.user_rows()] == ["greet"]


async def test_variables(project, monkeypatch):
    monkeypatch.setenv("TIMES", "4")
    monkeypatch.setenv("WHO", "a: ${TIMES} #")
    project.write(
        "patch.yml",
        INSERT
        + """      config:
        times: ${TIMES}
        greeting: ${WHO} $${HOME} $5 ${env:NOT_SET:-none}
    - {id: off, name: "${NOT_SET}", disabled: "${NOT_SET:-true}", config: {key: "${NOT_SET}"}}
""",
    )
    async with project.open() as tree:
        assert tree.rows[0].config["times"] == "${TIMES}"
    assert [(c.times, c.greeting) for c in project.log] == [(4, "a: ${TIMES} # ${HOME} $5 none")]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"---\n# 注释\n\n{text}\n\n...\n".encode(),
    ],
    ids=["bom", "utf-16", "crlf", "markers"],
)
async def test_a_patch_as_people_save_it(project, encode):
    project.patch.write_bytes(encode(INSERT + "      config:\n        greeting: |\n          你好\n"))
    async with project.open():
        assert project.log[0].greeting == "你好\n"


@pytest.mark.parametrize(
    "text", ["", "\ufeff", "\n\n", "# nothing\n", "---\n", "[]", "- insert:\n  # - id: x\n"]
)
async def test_a_patch_with_nothing_in_it(project, text):
    project.write("patch.yml", text)
    async with project.open() as tree:
        assert tree.rows == ()


async def test_anchors_and_yaml_1_2(project):
    project.write(
        "patch.yml",
        """
        - insert:
            - {id: a, name: ./greet.py, config: &base {greeting: no, times: 2}}
            - {id: b, name: ./greet.py, config: {greeting: 2026-01-02, <<: *base}}
        """,
    )
    async with project.open():
        assert [(c.greeting, c.times) for c in project.log] == [("no", 2), ("2026-01-02", 2)]


@pytest.mark.parametrize(
    ("text", "start", "advice"),
    [
        ("- id: greet\n  disable: true", "5: unknown key", 'Did you mean "disabled"?'),
        ("- inset: []", "4: unknown key", 'Did you mean "insert"?'),
        ("- remove: greet", "4: unknown key", "disabled: true"),
        ("- id: gret\n  disabled: true", "4: no row has", 'Did you mean "greet"?'),
        ("- id: new\n  name: ./new.py", "4: no row has", '"- insert:"'),
        ("- disabled: true", '4: this operation has no "id"', "- id: ROW"),
        ("- greet", "4: expected keys", "- id: ROW"),
        ("- id: greet\n  disabled: yes", "5: disabled: expected true or false", "not text"),
        ("- id: greet\n  config: Hi", "5: config: expected a mapping", "not text"),
        ("- id: greet\n  config:\n    greting: Hi", "6: greet: config.greting", 'Did you mean "greeting"?'),
        ("- id: greet\n  config:\n    greeting: 3.10", "6: greet: config.greeting", "in quotes"),
        (
            "- id: greet\n  config:\n    headers:\n      a: b\n      c: []",
            "8: greet: config.headers.c",
            "text",
        ),
        ("- id: greet\n  config:\n    log: ${SNAFFLE_HOMES}", "6: the environment", '"SNAFFLE_HOME"?'),
        ("- id: greet\n  config:\n    log: ${a b}", "6: write a variable", "$${"),
        ("- id: greet\n  id: other", '5: the key "id" is here twice', "dash"),
        ("- id: greet\n  insert: []", '4: "greet" is not a group', 'leave "id" out'),
        ("- insert:\n    id: x", "4: insert: expected a list", "not a mapping"),
        (
            "    - id: greet\n      name: ./greet.py",
            '4: the id "greet" is taken (patch.yml:2)',
            "- id: greet",
        ),
        ("    - name: ./greet.py", '4: this row needs an "id"', ""),
        ("    - id: x", "4: a row has either", '"name"'),
        ("    - {id: x, name: ./gret.py}", '4: "./gret.py" is not a .py file', 'Did you mean "greet.py"?'),
        ("    - {id: x, name: greet}", '4: "greet" is neither', '"./greet.py"'),
        ("    - {id: x, name: .greet}", '4: ".greet" is neither', ""),
        (
            "    - {id: x, name: snaffle.plugins.models.retri}",
            "4: ",
            'Did you mean "snaffle.plugins.models.retry"?',
        ),
        ("    - {id: x, name: ./greet.py:aply}", "4: ", 'Did you mean "apply"?'),
        ("    - {id: x, name: json}", "4: ", "needs a function named apply"),
        ("    - {id: x, name: ./greet.py, isolate: [Confg]}", "4: no enabled plugin", '"Config"?'),
        ("- id: greet\n\tdisabled: true", "5: this is not valid YAML", "not tabs"),
        ("- id: greet\n  config: {a: 1", "5: this is not valid YAML", "flow mapping"),
        (
            "- id:\xa0greet\n  disabled: true",
            "5: this is not valid YAML",
            "Line 4 has the character NO-BREAK",
        ),
        ("- id：greet\n  disabled: true", "5: this is not valid YAML", "FULLWIDTH COLON"),
        ("---\n- id: greet", "4: this is not valid YAML", "single document"),
        ("- !!python/object/apply:os.getcwd []", "4: a patch takes no YAML tags", "runs no code"),
    ],
)
async def test_a_mistake_is_named_with_its_line_and_nothing_runs(project, text, start, advice):
    project.write("patch.yml", INSERT + text)
    message = await project.error()
    assert message.startswith(f"patch.yml:{start}")
    assert advice in message
    assert project.log == []


async def test_a_file_that_is_not_a_patch(project):
    project.write("patch.yaml", "")
    assert (await project.error()).endswith('no such patch file. Did you mean "patch.yaml"?')
    assert "Is a directory" in await project.error(patches=[project.folder])
    project.write("patch.yml", "insert: []")
    assert (await project.error()).startswith("patch.yml:1: a patch is a list.")
    project.patch.write_bytes("# a\n# 注释".encode("gbk"))
    assert (await project.error()).startswith("patch.yml:2: this is not UTF-8")


@pytest.mark.parametrize(
    "line", ["times: ${KEY}", "greeting: [sk-123456", "log: a\n    log: sk-123456", "times: sk-123456"]
)
async def test_errors_show_no_secret(project, monkeypatch, line):
    monkeypatch.setenv("KEY", "sk-123456")
    project.write("patch.yml", f"{INSERT}- id: greet\n  config:\n    {line}")
    message = await project.error()
    assert message.startswith("patch.yml:")
    assert "123456" not in message


LAUGHS = "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 300_000, "at most 256 KiB"),
        (
            "- insert: [{id: g0, rows: []}]\n"
            + "".join(f"- {{id: g{n}, insert: [{{id: g{n + 1}, rows: []}}]}}\n" for n in range(20)),
            "at most 16 deep",
        ),
        ("[" * 5000, "more than 40 deep"),
        ("&a [*a]", "inside its own anchor"),
        (LAUGHS, "at most 50,000 values"),
        (f"[&a {'x' * 20_000}, {'*a, ' * 300}]", "4,000,000 characters"),
    ],
    ids=["size", "groups", "depth", "recursion", "aliases", "aliased text"],
)
async def test_limits(project, text, limit):
    project.write("patch.yml", text)
    assert limit in await project.error()


@pytest.mark.parametrize("form", ["*{}", "!{}", "!{}!x", "@{}", "%{}", "|{}", '"{}', "[{}", "!!int {}"])
async def test_a_password_that_is_not_valid_yaml_is_not_repeated(project, form):
    project.write("patch.yml", f"- id: db\n  config:\n    password: {form.format('hunter2hunter2')}\n")
    message = await project.error()
    assert message.startswith("patch.yml:") and "hunter2" not in message
