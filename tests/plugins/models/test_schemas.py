"""No tool's schema gets a request refused, and calls come back under the tool's own keys."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.plugins.models.wire.schemas import Rewrite, strict
from snaffle.services.log import ToolSchema
from tests.model_server import Call
from tests.plugins.models.rig import CITY, at, open_llm, request, result, said, user

TEXT = {"type": "string"}
PLAIN = {"type", "description", "enum", "anyOf", "items", "properties", "required", "minimum", "maximum"}
PLAIN |= {"minLength", "maxLength", "minItems", "maxItems"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def nodes(node):
    yield node
    named = [*node.get("properties", {}).values(), *node.get("$defs", {}).values()]
    for child in [*named, *node.get("anyOf", ()), *node.get("allOf", ()), node.get("items")]:
        if child is not None:
            yield from nodes(child)


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"enum": ["a"]}, {"enum": ["a"], "type": "string"}),
        ({"const": 1}, {"enum": [1], "type": "integer"}),
        ({"enum": ["a", None]}, {"anyOf": [{"type": "string", "enum": ["a"]}, {"type": "null"}]}),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": "String", "required": True, "description": None, "maxLength": None}, TEXT),
        ({"$ref": "https://example.com/schema"}, {}),
        ({"type": "string", "pattern": "(?=a)"}, {**TEXT, "description": '(pattern: "(?=a)")'}),
        ({"type": "integer", "minimum": 1, "default": 2}, {"type": "integer", "minimum": 1, "default": 2}),
        (True, {}),
    ],
)
def test_a_property_is_mended(given, sent):
    assert Rewrite(record(x=given)).schema == record(x=sent)


def test_a_union_at_the_top_becomes_one_object():
    schema = {
        "oneOf": [record(id=TEXT, a=TEXT), {"$ref": "#/definitions/B"}],
        "definitions": {"B": record(id=TEXT)},
    }
    assert Rewrite(schema).schema == record(id=TEXT, a=TEXT) | {"required": ["id"]}


def test_references_that_multiply_stay_small():
    links = {f"d{n}": record(**{key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}) for n in range(40)}
    schema = record(x={"$ref": "#/$defs/d0"}) | {"$defs": links}
    assert len(list(nodes(Rewrite(schema, plain=True).schema))) < 5000
    assert strict(schema) is None


JUNK = st.sampled_from([None, True, -1, 2, "", "array", [], [1, "a", [2]], ["array", "null"], {}])
WORDS = st.sampled_from(
    [*sorted(PLAIN), "const", "oneOf", "allOf", "prefixItems", "pattern", "not", "nullable"]
)
REFS = st.sampled_from(["#", "#/properties/a", "#/$defs/x", "#/anyOf/0"]).map(lambda to: {"$ref": to})
SCHEMAS = st.recursive(
    JUNK | REFS,
    lambda inner: (
        st.dictionaries(WORDS, inner | st.lists(inner, max_size=2), max_size=4)
        | st.dictionaries(st.sampled_from(["a", "$top", "城市", "required"]), inner).map(
            lambda p: record(**p)
        )
    ),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(SCHEMAS.filter(lambda schema: isinstance(schema, dict)), st.booleans())
def test_anything_becomes_a_schema_that_keeps_the_servers_rules(schema, plain):
    sent = Rewrite(schema, safe_keys=True, plain=plain).schema
    jsonschema.Draft202012Validator.check_schema(sent)
    assert sent["type"] == "object" and not sent.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}
    for node in nodes(sent):
        assert "enum" not in node or isinstance(node["type"], str)
        assert "array" not in node.get("type", ()) or "items" in node
        assert set(node.get("required", ())) <= node.get("properties", {}).keys()
        assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in node.get("properties", ()))
        assert "$ref" not in node or node["$ref"].removeprefix("#/$defs/") in sent["$defs"]
        assert not plain or (node.keys() <= PLAIN and ("type" in node) != ("anyOf" in node))
    strict(schema)


async def test_renamed_keys_are_mapped_both_ways_and_the_prefix_is_stable(server):
    def answer(received):
        [(outer, inner)] = received.body["tools"][0]["function"]["parameters"]["properties"].items()
        return Call("weather", {outer: [dict.fromkeys(inner["items"]["properties"], "x")]})

    server.script = answer
    rows = {"type": "array", "items": record(**{"$top": TEXT, "top": TEXT})}
    tools, memo = (ToolSchema("weather", "", record(**{"filter[id]": rows})),), {}
    async with open_llm(at(server)) as llm:
        [made] = (await llm.stream(request("compatible/claude", tools=tools, memo=memo))).content
        later = user("Hi"), said("compatible/claude", made), result(made.call_id, "ok")
        await llm.stream(request("compatible/claude", *later, tools=tools, memo=memo))
        await llm.stream(request("compatible/claude", *later, tools=tools))
    assert json.loads(made.arguments) == {"filter[id]": [{"$top": "x", "top": "x"}]}
    first, second, afresh = server.requests
    assert second.raw.startswith(first.raw[:-2]) and second.raw == afresh.raw
    assert "$top" not in second.messages[2]["tool_calls"][0]["function"]["arguments"]


def test_a_strict_schema_is_closed_and_describes_its_constraints():
    schema = record(place={"$ref": "#/$defs/P"}, n={"type": "integer", "minimum": 1}) | {"$defs": {"P": CITY}}
    closed = {"additionalProperties": False}
    wanted = record(place=CITY | closed, n={"type": "integer", "description": "(minimum: 1)"})
    assert strict(schema) == wanted | closed


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": TEXT},
        record(x={}),
        record(x={"type": "object", "additionalProperties": TEXT}),
        record(x=TEXT) | {"required": []},
        record(x={"type": "array", "items": {"$ref": "#"}}),
    ],
    ids=["list", "any", "dict", "optional", "recursive"],
)
def test_a_schema_that_strictness_would_narrow_has_no_strict_form(schema):
    assert strict(schema) is None
