"""A `template` that is a prompt of MLflow's registry."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import InputError, describe
from ..logs import logger
from ..params import GenerationParams, SamplingParams
from ..template import REGISTRY

_VARIABLE = re.compile(r"\{\{\s*([a-zA-Z_]\w*(?:\.[a-zA-Z_]\w*)*)\s*\}\}", re.ASCII)
_FOR_A_GATEWAY = ("provider", "model_name", "model")  # they say which model to call
_RENAMED = {"stop_sequences": "stop"} | dict.fromkeys(
    ("max_new_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"
)


def with_prompt_text(
    params: Mapping[str, object] | None,
    known: Collection[str] = GenerationParams.model_fields,
    pins: dict[str, str] | None = None,
) -> Mapping[str, object]:
    """The params, with the text of the prompt in place of its URI, over the prompt's own.
    `known` are the names of the task's params. `pins` has the version to read for an alias, or
    else is given the one that was read."""
    params = {} if params is None else params
    uri = params.get("template") if isinstance(params, Mapping) else None
    if not (isinstance(uri, str) and uri.startswith(REGISTRY)):
        return params
    import mlflow

    pins = {} if pins is None else pins
    uri = pins.get(uri, uri)
    try:
        prompt = mlflow.MlflowClient().load_prompt(uri, cache_ttl_seconds=0)
    except mlflow.MlflowException as error:
        raise InputError(f"Cannot read the `template` {uri}: {describe(error)}") from None
    if prompt is None:
        raise InputError(f"Cannot read the `template` {uri}: there is no such prompt.")
    if uri != prompt.uri:
        pins[uri] = prompt.uri
        logger.info("%s is %s.", uri, prompt.uri)
    defaults = _read_defaults(prompt, params)
    if unknown := [name for name in defaults if name not in known]:
        raise InputError(
            f"The `template` {uri} sets {', '.join(unknown)}, which this task cannot obey. To do "
            f"without, log the model with drop={unknown}, or give each as a param of None."
        )
    text, system = _split_turns(prompt.template, uri)
    if system is not None and params.get("system") is not None:
        raise InputError(f"The `template` {uri} has a system message, so leave out `system`.")
    params = {**defaults, **params, "template": _to_template(text)}
    return params | ({} if system is None else {"system": system})


def _read_defaults(prompt: Any, params: Mapping[str, object]) -> dict[str, Any]:
    """Its `model_config` and `response_format`, except where `params` has a say. Choices are not
    sampled, and a constraint ends the reply itself."""
    config = {"response_format": prompt.response_format, **(prompt.model_config or {})}
    config |= config.pop("extra_params", None) or {}
    config = {
        n: v for n, v in config.items() if v is not None and n not in (*_FOR_A_GATEWAY, *params)
    }
    form = config.pop("response_format", {"type": "text"})
    constrained = any(params.get(name) for name in ("choices", "schema", "json_schema", "regex"))
    if form.get("type") != "text" and not constrained:
        if form.get("type") == "json_schema":  # as OpenAI's requests wrap it
            form = form.get("json_schema", form).get("schema", {})
        config["json_schema"] = {"type": "object"} if form.get("type") == "json_object" else form
    renamed = {_RENAMED.get(name, name): value for name, value in config.items()}
    idle = SamplingParams.model_fields if params.get("choices") else ["stop"] * constrained
    return {name: value for name, value in renamed.items() if name not in (*params, *idle)}


def _split_turns(template: str | list[dict[str, Any]], uri: str) -> tuple[str, str | None]:
    turns = [{"role": "user", "content": template}] if isinstance(template, str) else template
    *system, text = texts = [turn.get("content") for turn in turns]
    if (
        [turn["role"] for turn in turns] not in (["user"], ["system", "user"])
        or not all(isinstance(each, str) for each in texts)
        or any(_VARIABLE.search(str(each)) for each in system)
    ):
        raise InputError(
            f"The `template` {uri} should be a text, or one user message after at most a system "
            "message that has no variables."
        )
    if any(re.search(r"\{%.*%\}", str(each), re.DOTALL) for each in texts):
        raise InputError(
            f"The `template` {uri} has Jinja's statements. Use only {{{{variables}}}}."
        )
    return str(text), system[0] if system else None


def _to_template(text: str) -> str:
    """The registry writes a variable as {{name}}, and any other brace stands for itself."""
    return "".join(
        f"{{{part}}}" if index % 2 else part.replace("{", "{{").replace("}", "}}")
        for index, part in enumerate(_VARIABLE.split(text))
    )
