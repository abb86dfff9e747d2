"""The official clients, on a server whose model recites a script."""

from contextlib import contextmanager

import anthropic
import openai
from fastapi.testclient import TestClient

from tests.support.engine import running
from tests.support.internals import begin_request, make_app
from tests.support.tiny import byte_tokenizer, write_reciting

KEY = "secret"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
REASONING = ["<think>", "\nLet me", " see.\n", "</think>", "\n\n"]
CALL = ['{"name": "add", "arguments": {"a"', ": 12, ", '"b": "}x"}}']
SCRIPT = [*REASONING, "One", " moment.", "<tool_call>", *CALL, "</tool_call>"]
ARGUMENTS = {"a": 12, "b": "}x"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
FUNCTION = {"name": "add", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED = [{"role": "user", "content": "Add."}]
CHAT = {"model": "any", "messages": ASKED}
RESPONSE = {"model": "any", "input": "Add.", "tools": [{"type": "function", **FUNCTION}]}
MESSAGE = CHAT | {"max_tokens": 50, "tools": [{"name": "add", "input_schema": SCHEMA}]}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSE,
    "/v1/messages": MESSAGE,
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}


class Clients:
    def __init__(self, http, scorer):
        self.http, self.scorer = http, scorer
        options = {"api_key": KEY, "http_client": http, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url="http://127.0.0.1/v1", max_retries=0, **options)
        self.anthropic = anthropic.Anthropic(base_url="http://127.0.0.1", max_retries=0, **options)

    def post(self, path, body):
        return self.http.post(path, json=body, headers={"x-api-key": KEY})

    def chat(self, **fields):
        """The whole choice, once it is known that the stream joins to it."""
        fields = CHAT | {"extra_body": fields.pop("extra", {}), "max_tokens": 64} | fields
        (whole,) = self.openai.chat.completions.create(**fields).choices
        chunks = [c.choices[0] for c in self.openai.chat.completions.create(**fields, stream=True)]
        assert chunks[0].delta.to_dict() == {"role": "assistant", "content": ""}
        assert chunks[-1].finish_reason == whole.finish_reason
        for name in ("content", "reasoning"):
            pieces = (getattr(chunk.delta, name, None) or "" for chunk in chunks)
            assert "".join(pieces) == (getattr(whole.message, name, None) or "")
        calls = [call.function for chunk in chunks for call in chunk.delta.tool_calls or []]
        expected = [call.function.arguments for call in whole.message.tool_calls or []]
        assert "".join(call.arguments for call in calls) == "".join(expected)
        tokens = [token.token for c in chunks if c.logprobs for token in c.logprobs.content]
        assert tokens == [
            token.token for token in (whole.logprobs and whole.logprobs.content) or []
        ]
        return whole

    def begin(self, path, body, stream=False):
        return begin_request(self.scorer, path, body, stream)

    def prompt(self, path, body):
        tokens = self.begin(path, body).jobs[0].request.tokens
        return self.scorer.engine_config.checkpoint.tokenizer.decode(tokens)


@contextmanager
def serving(folder, task="text-generation", origins=(), **settings):
    with (
        running(folder, task, **settings) as scorer,
        TestClient(make_app(scorer, api_key=KEY, origins=origins)) as http,
    ):
        yield Clients(http, scorer)


def reciting(folder, pieces, special=False):
    tokenizer = byte_tokenizer(TEMPLATE)
    for piece in pieces:
        tokenizer.add_tokens([piece], special_tokens=special and piece.startswith("<"))
    return serving(write_reciting(folder, tokenizer, pieces))
