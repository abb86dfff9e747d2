"""`/tokenize` and `/detokenize`, in vLLM's shapes. llama.cpp's `content` is understood too."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import Field
from tokenizers import Tokenizer

from ..errors import InputError
from ..model_info.engine_config import EngineConfig
from ..params import ChatParams, JsonObject
from ..preprocess.tokenizer import copy_backend, encode_texts, require_text
from ..preprocess.truncation import CHUNK, MOST_COUNTED, measure
from ..services.output_processor import OutputProcessor, Row
from .generating import AS_MESSAGES, Immediate, Translation
from .openai.chat import Chat
from .openai.requests import MAX_TOOLS, ChatRequest, Message, OpenAiRequest, Tool
from .route import Route

Text = Annotated[str, Field(max_length=4 * MOST_COUNTED)]
_MOST_TOKENS = 2 * MOST_COUNTED  # a character may take four
_OF_CHAT = {"messages", "tools", "add_generation_prompt", "continue_final_message"}
_OF_CHAT |= {"chat_template_kwargs"}


class TokenizeRequest(OpenAiRequest):
    prompt: Text | None = None
    content: Text | None = None
    messages: Annotated[list[Message], Field(min_length=1), AS_MESSAGES] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None


class DetokenizeRequest(OpenAiRequest):
    tokens: Annotated[
        list[Annotated[int, Field(ge=0, strict=True)]], Field(max_length=MOST_COUNTED)
    ]


class _Tokens(Translation):
    def __init__(self, engine_config: EngineConfig, model_name: str, chat: Chat | str) -> None:
        super().__init__(engine_config, model_name, chat)
        self._engine_config, self._chat = engine_config, chat

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if isinstance(self._chat, Chat):
            return self._chat.generator.renderer.backend
        return copy_backend(self._engine_config.checkpoint.tokenizer)


class Tokenize(_Tokens):
    name = "tokenize"
    route = Route("/tokenize", TokenizeRequest, ("count", "tokens"), computes=False)

    def begin(self, row: Row, params: ChatParams, *, stream: bool = False) -> OutputProcessor:
        request = TokenizeRequest.parse(row)
        if len(request.model_fields_set & {"prompt", "content", "messages"}) != 1:
            raise InputError("Send either `prompt` or `messages`.")
        tokens = self._of_chat(request, row, params) if request.messages else self._of_text(request)
        names = map(self._tokenizer.id_to_token, tokens)
        answer: dict[str, Any] = {
            "count": len(tokens),
            "max_model_len": self._engine_config.plan.max_context,
            "tokens": tokens,
            "token_strs": list(names) if request.return_token_strs else None,
        }
        return Immediate(answer)

    def _of_text(self, request: TokenizeRequest) -> list[int]:
        if stray := sorted(request.model_fields_set & _OF_CHAT):
            raise InputError(f"`{stray[0]}` goes with `messages`, and not with `prompt`.")
        text = require_text(request.prompt or request.content or "", "prompt", allow_blank=True)
        if len(text) > CHUNK and measure(self._tokenizer, text, _MOST_TOKENS)[1] > _MOST_TOKENS:
            raise InputError(f"The text has more than the limit of {_MOST_TOKENS:,} tokens.")
        special = request.add_special_tokens
        special = request.content is None if special is None else special  # each as its server does
        return encode_texts(self._tokenizer, [text], special=special)[0].ids

    def _of_chat(self, request: TokenizeRequest, row: Row, params: ChatParams) -> list[int]:
        if isinstance(self._chat, str):
            raise InputError(f"This model cannot read `messages`. {self._chat}")
        if request.add_special_tokens:
            raise InputError(
                "The chat template adds the special tokens: drop `add_special_tokens`."
            )
        chat = ChatRequest.parse({name: row.get(name) for name in _OF_CHAT})
        return list(self._chat.tokens(chat, params))


class Detokenize(_Tokens):
    name = "detokenize"
    route = Route("/detokenize", DetokenizeRequest, ("prompt",), computes=False)

    def begin(self, row: Row, params: ChatParams, *, stream: bool = False) -> OutputProcessor:
        tokens, size = DetokenizeRequest.parse(row).tokens, self._tokenizer.get_vocab_size()
        if max(tokens, default=0) >= size:
            raise InputError(f"`tokens` must be ids from 0 to {size - 1}.")
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return Immediate({"prompt": text, "content": text})
