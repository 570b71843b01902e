from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle.services.tools.conversion import Converter

ROW = {
    "type": "object",
    "properties": {
        "a": {"type": "integer"},
        "b": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/row"}}, {"type": "null"}]},
        "c": {"enum": [1, "x"]},
        "d": {"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "integer"}},
    },
}
SCHEMA = {"type": "array", "items": {"$ref": "#/$defs/row"}, "$defs": {"row": ROW}}
values = st.recursive(
    st.sampled_from([1, 1.0, "1", "x", True, None, "[]"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("abcde"), inner, max_size=2),
    max_leaves=5,
)


class OneByOne(Converter):
    def _all_fit(self, values, forms):
        return False


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from("abcde"), values, max_size=2), max_size=3))
def test_looking_at_columns_converts_as_looking_at_each_value_does(rows):
    assert repr(Converter(SCHEMA)(rows)) == repr(OneByOne(SCHEMA)(rows))
