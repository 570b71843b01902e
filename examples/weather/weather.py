from typing import Any

from snaffle import Tools, define_tool


async def look_up(arguments: dict[str, Any]) -> dict[str, Any]:
    # Sample data. A real plugin would ask a weather service here.
    return {"city": arguments["city"], "weather": "sunny", "temperature": 24}


get_city_weather = define_tool(
    name="get_city_weather",
    description="查询指定城市的当前天气。",
    parameters={
        "type": "object",
        "properties": {"city": {"type": "string", "description": "城市名称，例如北京。"}},
        "required": ["city"],
        "additionalProperties": False,
    },
    output={
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "weather": {"type": "string"},
            "temperature": {"type": "number"},
        },
        "required": ["city", "weather", "temperature"],
    },
    execute=look_up,
)


def apply(tools: Tools) -> None:
    tools.register(get_city_weather)
