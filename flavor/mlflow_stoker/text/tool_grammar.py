"""The grammar of a tool call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .grammar import embedded, literal
from .tool_schemas import closed


def call_grammar(
    functions: Mapping[str, Any],
    *,
    otherwise: str | None = None,
    tags: tuple[Sequence[str | int], Sequence[str | int]] | None = None,
) -> str:
    """One call of one function, or else what the grammar `otherwise` allows. The call may stand
    between one of the opening and one of the closing `tags`, which are texts or tokens."""
    starts = ["call"]
    rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}"]
    for index, (name, schema) in enumerate(functions.items()):
        head = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        rules += [  # each schema stays a root of its own, so that `$ref` works
            f'call_{index}: {head} arguments_{index} "}}"',
            f"arguments_{index}: {embedded(closed({'type': 'object', **schema}))}",
        ]
    if tags:
        opening, closing = (
            " | ".join(f"<[{tag}]>" if isinstance(tag, int) else literal(tag) for tag in some)
            for some in tags
        )
        starts.append(rf'({opening}) "\n"? call ("\n"? ({closing}))?')
    if otherwise:
        starts.append("answer")
        rules.append(otherwise.replace("start:", "answer:", 1))
    return "\n".join([f"start: {' | '.join(starts)}", *rules])
