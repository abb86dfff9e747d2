"""Chat templates that write reasoning and calls as families of models do, from their published
formats. In each, `name` and `arguments` are those of a call `c`, and `thought` is the reasoning."""

# ruff: noqa: RUF001, E501

from dataclasses import dataclass

from tests.support.tiny import byte_tokenizer

JSON = "{{ arguments | tojson }}"
OBJECT = '{"name": "{{ name }}", "arguments": ' + JSON + "}"
BARE = "{{ v if v is string else v | tojson }}"


def each_argument(text, comma=""):
    return (
        "{% for k, v in arguments.items() %}" + text + "{{ '' if loop.last else '" + comma + "' }}"
        "{% endfor %}"
    )


@dataclass(frozen=True)
class Family:
    call: str
    special: str = ""  # tokens, with spaces between them
    plain: str = ""
    calls: tuple[str, str, str] = ("", "", "")  # before, between and after
    reasoning: tuple[str, str] | None = None
    opens: bool = False  # the prompt opens the reasoning
    answer: tuple[str, str] = ("", "")
    key: str = "reasoning_content"
    turn: str = "<|im_start|>{{ role }}\n"
    ends: tuple[str, str] = ("<|im_end|>", "<|im_end|>")  # of an answer, and of calls
    text_with_calls: bool = True
    macros: str = ""

    @property
    def template(self):
        before, between, after = self.calls
        opening, closing = self.reasoning or ("", "")
        thinks = "{% if thought %}" + opening + "{{ thought }}" + closing + "{% endif %}"
        text = (
            self.macros
            + "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
            "{% set role, thought = m.role, m." + self.key + " %}" + self.turn
            + "{% if role != 'assistant' %}{{ m.content }}" + self.ends[0] + "{% else %}"
            + (thinks if self.reasoning else "")
            + "{% if m.content %}" + "{{ m.content }}".join(self.answer) + "{% endif %}"
            "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
            "{% set name, arguments = c.function.name, c.function.arguments %}" + self.call
            + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + self.ends[1]
            + "{% else %}" + self.ends[0] + "{% endif %}{% endif %}{% endfor %}"
            "{% if add_generation_prompt %}{% set role = 'assistant' %}" + self.turn
            + opening * self.opens + "{% endif %}"
        )  # fmt: skip
        return text.replace("%}\n", "%}{{ '\\n' }}").replace("%} ", "%}{{ ' ' }}")

    def add_tokens(self, tokenizer):
        special = ["<|im_start|>", *self.ends, *self.special.split()]
        tokenizer.add_tokens([token for token in special if token], special_tokens=True)
        tokenizer.add_tokens(self.plain.split())
        return tokenizer

    def tokenizer(self):
        return self.add_tokens(byte_tokenizer(self.template))

    def written(self, tokenizer, message):
        """What the model would write for this message, less the end of its turn."""
        asked = [{"role": "user", "content": "Go."}]
        options = {"tokenize": False, "chat_template": self.template}
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template([*asked, message], **options)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).removesuffix(self.ends[bool(message.get("tool_calls"))])


THINK = ("<think>\n", "\n</think>\n\n")
TAGS = "<tool_call> </tool_call> <think> </think>"
DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜>"
DEEPSEEK += " <｜tool▁sep｜>"
DEEPSEEK_CALLS = ("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>")
MISTRAL = {"turn": "{{ '' if role == 'assistant' else '[INST]' }}", "ends": ("</s>", "</s>")}
CHANNELS = "<|start|> <|end|> <|channel|> <|message|> <|constrain|>"
GEMMA_VALUE = (
    """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for w in v %}{{ value(w) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

FAMILIES = {
    "Qwen3": Family(
        f"<tool_call>\n{OBJECT}\n</tool_call>", plain=TAGS, calls=("\n", "\n", ""), reasoning=THINK
    ),
    "Qwen3.5": Family(
        "<tool_call>\n<function={{ name }}>\n"
        + each_argument("<parameter={{ k }}>\n" + BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        plain=TAGS,
        calls=("\n\n", "\n", ""),
        reasoning=THINK,
        opens=True,
    ),
    "Seed-OSS": Family(
        "<seed:tool_call>\n<function={{ name }}>\n"
        + each_argument("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        plain="<seed:tool_call> </seed:tool_call> <seed:think> </seed:think>",
        calls=("\n", "\n", ""),
        reasoning=("<seed:think>", "</seed:think>\n"),
    ),
    "GLM-4.7": Family(
        "<tool_call>{{ name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + BARE + "</arg_value>")
        + "</tool_call>",
        plain=f"{TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
        reasoning=("<think>", "</think>"),
        opens=True,
    ),
    "DeepSeek-V3": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n"
        + JSON
        + "\n```<｜tool▁call▁end｜>",
        plain=DEEPSEEK,
        calls=DEEPSEEK_CALLS,
    ),
    "DeepSeek-V3.1": Family(
        "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>",
        plain=f"{DEEPSEEK} <think> </think>",
        calls=DEEPSEEK_CALLS,
        reasoning=("<think>", "</think>"),
        opens=True,
    ),
    "DeepSeek-V3.2": Family(
        '<｜DSML｜invoke name="{{ name }}">\n'
        + each_argument(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
            + BARE
            + "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        special="｜DSML｜",
        calls=("\n\n<｜DSML｜function_calls>\n", "", "</｜DSML｜function_calls>"),
        reasoning=("<think>", "</think>"),
    ),
    "MiniMax-M2": Family(
        '<invoke name="{{ name }}">\n'
        + each_argument('<parameter name="{{ k }}">' + BARE + "</parameter>\n")
        + "</invoke>\n",
        plain="<minimax:tool_call> </minimax:tool_call>",
        calls=("\n<minimax:tool_call>\n", "", "</minimax:tool_call>"),
        reasoning=THINK,
        opens=True,
    ),
    "Kimi-K2": Family(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        special="<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        calls=("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    ),
    "Mistral Nemo": Family(
        OBJECT[:-1] + ', "id": "{{ c.id }}"}',
        special="[INST] [TOOL_CALLS]",
        calls=("[TOOL_CALLS][", ", ", "]"),
        **MISTRAL,
    ),
    "Mistral Small 3.2": Family(
        "[TOOL_CALLS]{{ name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON,
        special="[INST] [TOOL_CALLS] [CALL_ID] [ARGS]",
        **MISTRAL,
    ),
    "Ministral 3": Family(
        "[TOOL_CALLS]{{ name }}[ARGS]" + JSON,
        special="[INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        reasoning=("[THINK]", "[/THINK]"),
        **MISTRAL,
    ),
    "Llama 3.1": Family(
        OBJECT.replace('"arguments"', '"parameters"'),
        special="<|python_tag|>",
        calls=("", "; ", ""),
        ends=("<|eot_id|>", "<|eom_id|>"),
        text_with_calls=False,
    ),
    "Granite 4": Family(
        '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</tool_call>',
        plain="<tool_call> </tool_call>",
        calls=("", "\n", ""),
    ),
    "LFM2.5": Family(
        "{{ name }}(" + each_argument("{{ k }}={{ '%r' % (v,) }}", ", ") + ")",
        special="<|tool_call_start|> <|tool_call_end|>",
        calls=("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        reasoning=("<think>", "</think>"),
        key="thinking",
    ),
    "Olmo 3": Family(
        "{{ name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")",
        calls=("<function_calls>", "\n", "</function_calls>"),
    ),
    "Gemma 4": Family(
        "<|tool_call>call:{{ name }}{{ value(arguments) }}<tool_call|>",
        special='<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        reasoning=("<|channel>thought\n", "\n<channel|>"),
        ends=("<turn|>", "<|tool_response>"),
        macros=GEMMA_VALUE,
    ),
    "Command A": Family(
        '\n    {"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ name }}", "parameters": '
        + JSON
        + "}",
        plain="<|START_THINKING|> <|END_THINKING|> <|START_ACTION|> <|END_ACTION|> "
        "<|START_RESPONSE|> <|END_RESPONSE|>",
        calls=("<|START_ACTION|>[", ",", "\n]<|END_ACTION|>"),
        reasoning=("<|START_THINKING|>", "<|END_THINKING|>"),
        answer=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        key="thinking",
    ),
    "Apertus": Family(
        '{"{{ name }}": ' + JSON + "}",
        special="<|tools_prefix|> <|tools_suffix|> <|inner_prefix|> <|inner_suffix|>",
        calls=("<|tools_prefix|>[", ", ", "]<|tools_suffix|>"),
        reasoning=("<|inner_prefix|>", "<|inner_suffix|>"),
    ),
    "MiniCPM5": Family(
        '<function name="{{ name }}">'
        + each_argument(
            '<param name="{{ k }}">'
            "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '\\n' in v else v }}</param>"
        )
        + "</function>",
        calls=("", "\n", ""),
        reasoning=THINK,
    ),
    "gpt-oss": Family(
        " to=functions.{{ name }}<|channel|>commentary json<|message|>" + JSON,
        special=CHANNELS,
        calls=("", "<|end|><|start|>assistant", ""),
        reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer=("<|channel|>final<|message|>", ""),
        key="thinking",
        turn="<|start|>{{ role }}{{ '' if role == 'assistant' else '<|message|>' }}",
        ends=("<|return|>", "<|call|>"),
        text_with_calls=False,
    ),
}
