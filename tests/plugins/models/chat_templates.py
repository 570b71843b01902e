"""Small chat templates, one for each way in which real ones deal with tools."""


def _template(offer="", call=""):
    return (
        "{{ bos_token }}{% if tools %}" + offer + "{% endif %}"
        "{% for m in messages %}({{ m.role }}){{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{{ eos_token }}{% endfor %}(assistant)"
    )


_OFFER = "Tools: {{ tools | map(attribute='function') | list | tojson }}"

NO_TOOLS = _template()
"""Like SmolLM2's."""
DROPS_CALLS = _template(_OFFER + ' Write <tool_call>{"name": ...}</tool_call>')
"""Like SmolLM3's."""
TAGGED = _template(_OFFER, "<tool_call>{{ c.function | tojson }}</tool_call>")
"""Like Qwen's."""
BARE_JSON = _template(
    _OFFER,
    "{{ raise_exception('One call only.') if loop.length > 1 else '' }}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
)
"""Like Llama 3's."""
LISTED = _template(
    _OFFER,
    "{{ raise_exception('A bad id.') if c.id | length != 9 else '' }}[TOOL_CALLS][{{ c.function | tojson }}]",
)
"""Like Mistral's."""
