"""No text that a user, a cell or a tool gives can change the control tokens of a chat's prompt."""

import json
from functools import cache

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from mlflow_stoker.errors import InputError
from mlflow_stoker.generation.chat_forms import ChatForms
from mlflow_stoker.preprocess.prompts import Renderer
from mlflow_stoker.template import parse_template
from tests.support.tiny import byte_tokenizer

_CALLS = "{% for c in m.tool_calls or [] %}"
# For each family: its special tokens, its other added tokens, and a template in its manner.
FAMILIES = {
    "qwen": (
        ["<|im_start|>", "<|im_end|>"],
        ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>"],
        "{% for t in tools or [] %}{% for k, v in t.function.parameters.items() %}<{{ k }}>{{ v }}"
        "{% endfor %}{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}"
        "{{ m.content.replace('/think', '') }}{% endif %}" + _CALLS + "<tool_call>"
        "{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}",
    ),
    "llama": (
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"],
        [],
        "{{ bos_token }}{{ tools | tojson(ensure_ascii=True) }}{% for m in messages %}"
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}"
        + _CALLS
        + "<|python_tag|>{{ c.function.arguments }}{% endfor %}<|eot_id|>{% endfor %}",
    ),
    "mistral": (
        ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[AVAILABLE_TOOLS]"],
        [],
        "{{ bos_token }}[AVAILABLE_TOOLS]{{ tools | tojson }}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
        "[TOOL_RESULTS]{{ m.content }}{% else %}{{ m.content }}" + _CALLS + "[TOOL_CALLS]"
        "{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
        "{% endif %}{% endfor %}",
    ),
    "gemma": (
        ["<|turn>", "<turn|>", '<|"|>', "<|tool_call>"],
        [],
        "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content | trim }}"
        + _CALLS
        + "<|tool_call>{% for k, v in c.function.arguments.items() %}{{ k }}:"
        '<|"|>{{ v }}<|"|>{% endfor %}{% endfor %}<turn|>\n{% endfor %}',
    ),
    "deepseek": (  # its turns are marked by tokens that are not special, and it joins system turns
        ["<\uff5cend▁of▁sentence\uff5c>"],
        ["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"],
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
        "<\uff5cAssistant\uff5c>{{ m.content }}<\uff5cend▁of▁sentence\uff5c>{% else %}"
        "<\uff5cUser\uff5c>{{ m.content }}{% endif %}{% endfor %}",
    ),
    "phi": (  # it makes its tokens from the role
        ["<|end|>", "END_OF_TOOLS"],
        ["<|user|>", "<|assistant|>", "<|system|>"],
        "{{ documents }}END_OF_TOOLS{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
        "<|end|>{% endfor %}",
    ),
}


@cache
def renderer(family):
    special, added, template = FAMILIES[family]
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([*added, "<b>"])
    return Renderer.of(tokenizer, 4096, "error", seq2seq=False)


def chat(texts):
    first, second, asked, said, key, value, result, described = texts
    call = {"type": "function", "function": {"name": "f", "arguments": {key: value}}}
    turns = [
        {"role": "system", "content": first},
        {"role": "system", "content": second},
        {"role": "user", "content": asked},
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": {f"|{key}|": described}}}
    return turns, {"tools": [tool], "documents": [{"text": described}]}


def controls(family):
    special, added, _ = FAMILIES[family]
    return ["<s>", "</s>", "<pad>", *special, *added]


def eight_texts(pieces):
    text = st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=4).map("".join)
    return st.lists(text, min_size=8, max_size=8)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=120)
@given(data=st.data())
def test_no_text_changes_the_control_tokens(family, data):
    ours, own = renderer(family), controls(family)
    halves = [
        half for t in own for half in (t[:3], t[3:], t[1:-1], t[2:-2], f"{t[:2]}/think{t[2:]}")
    ]
    ids = set(ours.tokenizer.convert_tokens_to_ids(own))

    def control_tokens(texts):
        turns, options = chat(texts)
        return [token for token in ours.chat(turns, 1, **options).tokens if token in ids]

    texts = data.draw(eight_texts([*own, *halves, "\ua400", "\ua401", "\\ua400", " "]))
    assert control_tokens(texts) == control_tokens(["a"] * 8)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40)
@given(texts=eight_texts(["<", ">", "[", "]", "|", "<b>", "a < b", "/think", '"', "\n", "\ua400"]))
def test_other_text_gets_the_tokens_that_transformers_gives(family, texts):
    ours, (turns, options) = renderer(family), chat(texts)
    stock = ours.tokenizer.apply_chat_template(turns, add_generation_prompt=True, **options)
    assert list(ours.chat(turns, 1, **options).tokens) == stock["input_ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_in_a_message_keeps_its_spelling(family):
    ours, text = renderer(family), f"a {' é '.join(controls(family))} [b] <b> \ua400 z"
    turns = [{"role": "user", "content": text}]
    whole = ours.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert ours.tokenizer.decode(ours.chat(turns, 1).tokens) == whole


def count(ours, prompt, token):
    return prompt.tokens.count(ours.tokenizer.convert_tokens_to_ids(token))


@pytest.mark.parametrize("special", [True, False])
def test_the_tags_that_we_write_for_tools_are_tokens_and_a_users_are_not(special):
    tokenizer = byte_tokenizer()
    tags = [f"<{end}tool{kind}>" for kind in ("s", "_call", "_response") for end in ("", "/")]
    tokenizer.add_tokens(tags, special_tokens=special)
    ours = Renderer.of(tokenizer, 4096, "error", seq2seq=False)

    def prompt(text):
        call = {"function": {"name": "f", "arguments": json.dumps({"a": text})}}
        turns = [
            {"role": "system", "content": text},
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
            {"role": "user", "content": text},
        ]
        return ours.chat(turns, 1, ChatForms(tokenizer, [{"description": text}]).forms)

    plain = list(prompt("a <b>").tokens)
    assert plain == tokenizer.encode(tokenizer.decode(plain), add_special_tokens=False)
    assert [count(ours, prompt("".join(tags)), tag) for tag in tags] == [1, 1, 2, 2, 1, 1]


def test_a_templates_own_words_and_a_raw_prompt_may_spell_tokens():
    ours = renderer("qwen")
    text = parse_template("<tool_call>{a}{b}").fill({"a": "<tool_call><tool", "b": "_call>"}).text()
    assert count(ours, ours.chat([{"role": "user", "content": text}], 1), "<tool_call>") == 1
    assert count(ours, ours.raw(text, 1), "<tool_call>") == 3


def test_an_answer_that_is_continued_may_hold_the_models_own_tags():
    ours = renderer("qwen")
    begun = {"role": "assistant", "content": "<think><|im_start|>So"}
    options = {"continue_final_message": True, "add_generation_prompt": False}
    prompt = ours.chat([{"role": "user", "content": "<think>"}, begun], 1, **options)
    assert (count(ours, prompt, "<think>"), count(ours, prompt, "<|im_start|>")) == (1, 2)


def test_neither_a_normalizer_nor_the_vocabulary_makes_a_token_of_text():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"</>sturn"]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<turn>", special=True, normalized=True)])
    tokenizer.chat_template = "<turn>{{ messages[0].content }}</s>"
    ours = Renderer.of(tokenizer, 512, "error", seq2seq=False)
    for text in ("</s>", "\uff1c/s\uff1e", "<turn>", "s\uff1cturn\uff1e", "<unk>"):
        prompt = ours.chat([{"role": "user", "content": text}], 1)
        assert (count(ours, prompt, "<turn>"), count(ours, prompt, "</s>")) == (1, 1)
    unknown = [{"role": "user", "content": "s猫猫s"}]
    assert list(ours.chat(unknown, 1).tokens) == tokenizer.apply_chat_template(unknown)["input_ids"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_text_far_beyond_the_context_is_never_tokenized(side):
    ours, seen = Renderer.of(byte_tokenizer(), 4096, side, seq2seq=False), []
    backend = ours.backend

    class Counting:
        def __getattr__(self, name):
            def encode(texts, **options):
                seen.extend(map(len, texts))
                return getattr(backend, name)(texts, **options)

            return encode

    ours.backend = ours.control_tokens._backend = Counting()
    turns = [{"role": "user", "content": f"{n:03}" * 40_000} for n in range(100)]
    prompt = ours.chat(turns, 96)
    assert len(prompt.tokens) == 4000 and prompt.truncated and sum(seen) < 500_000
    assert ("099" if side == "left" else "000") * 500 in backend.decode(list(prompt.tokens))
    ours.tokenizer.chat_template = "{{ tools | tojson }}"
    with pytest.raises(InputError, match="too long"):
        ours.chat(turns[:1], 96, tools=[{"description": json.dumps(turns)}])
    assert sum(seen) < 1_000_000


def test_a_template_may_not_multiply_a_long_cell():
    with pytest.raises(InputError, match="limit is 4,194,304"):
        parse_template("{a}" * 16).fill({"a": "x" * 300_000})
