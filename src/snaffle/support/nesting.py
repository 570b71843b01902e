"""The one limit on how deeply JSON from outside may nest, so that no later walk of it overflows the stack."""

MAX_DEPTH = 100


def too_deep(json: str | bytes, value: object) -> bool:
    """Say whether `value`, which was decoded from `json`, nests more than `MAX_DEPTH` levels."""
    if len(json) <= 2 * MAX_DEPTH:
        return False
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        groups = (item.values() if type(item) is dict else item for item in level)
        level = [child for group in groups for child in group if type(child) in (dict, list)]
    return bool(level)
