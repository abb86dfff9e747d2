"""A tool's parameters: the schema that its arguments are held to, and their types."""

from typing import Any

_SAYS_SO = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DIRECT = ("items", "prefixItems", "additionalProperties")
_COMBINING = ("allOf", "anyOf", "oneOf")
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}
# A grammar can hold a string to these only as JSON, so it has quotes even in a form that has none.
_NEEDS_QUOTES = {"pattern", "format", "allOf", "oneOf"}
QUOTED = "quoted"  # it stands among the types of such a parameter


def close_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema lets an object have keys beside its `properties`, and a function does not. So
    each object that lists its properties is closed, unless it says otherwise.

    An object that is described in several parts stays open: no value would fit them all if each
    refused the others' keys.
    """
    shared: set[str] = set()  # the `$ref`s that are such parts

    def close(schema: Any, path: str, part: bool = False) -> Any:
        if isinstance(schema, list):
            return [close(each, "", part) for each in schema]
        if not isinstance(schema, dict):
            return schema
        combined = _count_descriptions(schema) > 1
        part = part or combined or path in shared
        if part and isinstance(schema.get("$ref"), str):
            shared.add(schema["$ref"])
        result = dict(schema)
        for key, value in schema.items():
            if key in _BY_NAME and isinstance(value, dict):
                result[key] = {n: close(each, f"{path}/{key}/{n}") for n, each in value.items()}
            elif key in _DIRECT or key in _COMBINING:
                result[key] = close(value, "", part and key in _COMBINING)
        # Empty `properties` mean no arguments at the top, and any object further down.
        names, required = schema.get("properties"), as_list(schema.get("required"))
        if isinstance(names, dict) and (names or path == "#") and not part:
            unlisted = [name for name in required if str(name) not in names]
            if not _SAYS_SO & schema.keys():
                result["properties"] |= {str(name): {} for name in unlisted}
                result["additionalProperties"] = False
        return result

    close(parameters, "#")
    followed: set[str] = set()
    while parts := shared - followed:  # a definition may come before the use that makes it a part
        followed |= parts
        for reference in parts:
            close(resolve_ref(reference, parameters), reference)
    return close(parameters, "#")


def _count_descriptions(schema: Any) -> int:
    """In how many places the keys of one object are described."""
    if not isinstance(schema, dict):
        return 0
    count = ("properties" in schema) + ("$ref" in schema)
    for key in _COMBINING:
        if isinstance(members := schema.get(key), list):
            counts = [min(_count_descriptions(member), 1) for member in members]
            count += sum(counts) if key == "allOf" else max(counts, default=0)
    return count


def json_type(value: Any) -> str:
    return _TYPES[type(value)]


def resolve_ref(reference: Any, root: dict[str, Any]) -> Any:
    """What a `$ref` points to within its own schema, or None."""
    target: Any = root if str(reference).partition("/")[0] == "#" else None
    for step in str(reference).split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def parameter_types(root: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a parameter may have. It is empty if the schema does not say."""
    types: set[str] = set()
    waiting: list[tuple[Any, bool]] = [(root, False)]  # each says if it describes the parameter
    seen: set[tuple[int, bool]] = set()
    while waiting:
        schema, own = waiting.pop()
        if not isinstance(schema, dict) or (id(schema), own) in seen:
            continue
        seen.add((id(schema), own))
        parts = [part for name in _COMBINING for part in as_list(schema.get(name))]
        waiting += [(part, own) for part in (*parts, resolve_ref(schema.get("$ref"), root))]
        if not own:
            names = schema.get("properties")
            other = schema.get("additionalProperties")
            waiting.append((names.get(key, other) if isinstance(names, dict) else other, True))
            continue
        values = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
        types |= {*map(json_type, values)} or {*map(str, as_list(schema.get("type")))}
        types |= {"null"} if schema.get("nullable") else set()
        mixed = {*map(json_type, values)} - {"null"} > {"string"}  # "7" must differ from 7
        types |= {QUOTED} if mixed or _NEEDS_QUOTES & schema.keys() else set()
    return types


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
