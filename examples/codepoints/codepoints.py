from snaffle import Tools, tool

MAX_UTF16_UNITS = 10_000


@tool(render=lambda arguments, count: f"Unicode 码点数:{count}")
async def count_codepoints(text: str) -> int:
    """Count the Unicode code points in a text.

    Args:
        text: The text to count.
    """
    if not text.strip():
        raise ValueError("text must not be blank")
    if len(text.encode("utf-16-le")) // 2 > MAX_UTF16_UNITS:
        raise ValueError(f"text must be at most {MAX_UTF16_UNITS:,} UTF-16 code units long")
    return len(text)


def apply(tools: Tools) -> None:
    tools.register(count_codepoints)
