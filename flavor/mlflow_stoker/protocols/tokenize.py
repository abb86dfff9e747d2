"""`/tokenize` and `/detokenize`, in vLLM's shapes. llama.cpp's `content` is understood too."""

from typing import Annotated

from pydantic import Field
from tokenizers import Tokenizer

from ..errors import CheckpointError, InputError
from ..generation.conversation import tokenize_chat
from ..params import ChatParams, JsonObject, Params
from ..preprocess.tokenizer import encode_text, require_text
from ..preprocess.truncation import CHUNK, MOST_COUNTED, measure
from ..services.output_processor import Collector, OutputProcessor, Result
from .generating import MessageList, ToolList
from .openai.chat import CHAT, ChatRequest, Message, Tool
from .route import Context, RequestBody, Route

Text = Annotated[str, Field(max_length=4 * MOST_COUNTED)]
_MOST_TOKENS = 2 * MOST_COUNTED  # a character may take four
_OF_CHAT = {"messages", "tools", "add_generation_prompt", "continue_final_message"}
_OF_CHAT |= {"chat_template_kwargs"}


class TokenizeRequest(RequestBody):
    prompt: Text | None = None
    content: Text | None = None
    messages: MessageList[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    tools: ToolList[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None


class DetokenizeRequest(RequestBody):
    tokens: Annotated[
        list[Annotated[int, Field(ge=0, strict=True)]], Field(max_length=MOST_COUNTED)
    ]


def tokenize(request: TokenizeRequest, context: Context[ChatParams]) -> OutputProcessor:
    if len(request.model_fields_set & {"prompt", "content", "messages"}) != 1:
        raise InputError("Send either `prompt` or `messages`.")
    tokenizer = context.services.tokenizer
    tokens = (
        _encode_chat(request, context) if request.messages else _encode_text(request, tokenizer)
    )
    answer: Result = {
        "count": len(tokens),
        "max_model_len": context.services.config.plan.max_context,
        "tokens": tokens,
        "token_strs": [*map(tokenizer.id_to_token, tokens)] if request.return_token_strs else None,
    }
    return Collector([], lambda _: answer)


def _encode_text(request: TokenizeRequest, tokenizer: Tokenizer) -> list[int]:
    if stray := sorted(request.model_fields_set & _OF_CHAT):
        raise InputError(f"`{stray[0]}` goes with `messages`, and not with `prompt`.")
    text = require_text(request.prompt or request.content or "", "prompt", allow_blank=True)
    if len(text) > CHUNK and measure(tokenizer, text, _MOST_TOKENS)[1] > _MOST_TOKENS:
        raise InputError(f"The text has more than the limit of {_MOST_TOKENS:,} tokens.")
    special = request.add_special_tokens
    special = request.content is None if special is None else special  # each as its server does
    return encode_text(tokenizer, text, special=special).ids


def _encode_chat(request: TokenizeRequest, context: Context[ChatParams]) -> list[int]:
    try:
        CHAT.require(context.services)
    except CheckpointError as error:
        raise InputError(f"This model cannot read `messages`. {error}") from None
    if request.add_special_tokens:
        raise InputError("The chat template adds the special tokens: drop `add_special_tokens`.")
    fields = {name: getattr(request, name) for name in request.model_fields_set & _OF_CHAT}
    conversation = ChatRequest.model_construct(**fields).to_conversation()
    return list(tokenize_chat(context.services.generator, conversation, context.defaults))


def detokenize(request: DetokenizeRequest, context: Context[Params]) -> OutputProcessor:
    tokenizer = context.services.tokenizer
    if max(request.tokens, default=0) >= (size := tokenizer.get_vocab_size()):
        raise InputError(f"`tokens` must be ids from 0 to {size - 1}.")
    text = tokenizer.decode(request.tokens, skip_special_tokens=False)
    return Collector([], lambda _: {"prompt": text, "content": text})


TOKENIZE = Route(
    path="/tokenize",
    request=TokenizeRequest,
    begin=tokenize,
    keys=("count", "tokens"),
    Params=ChatParams,
    computes=False,
)
DETOKENIZE = Route(
    path="/detokenize",
    request=DetokenizeRequest,
    begin=detokenize,
    keys=("prompt",),
    Params=Params,
    computes=False,
)
