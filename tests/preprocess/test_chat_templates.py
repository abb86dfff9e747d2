"""Conversations with tools, through templates that have rules of their own."""

import json

import pytest

import mlflow_stoker as stoker
from tests.support.engine import running
from tests.support.tiny import TEMPLATE, byte_tokenizer, write_reciting

BODY = '{"name": "add", "arguments": {"a": 2}}'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
NATIVE = "{{ tools | length if tools }}{% for m in messages %}[{{ m.role }}]BODY{% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.id }}={{ c.function.name }}{% endfor %}"
SHORT_IDS = NATIVE.replace(
    "BODY",
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}"
    "{{ id if id | length == 9 and id.isalnum() else raise_exception('bad id') }}{% endfor %}",
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}"
    "{% endfor %}"
)


def user(text):
    return {"role": "user", "content": text}


def calling(*ids, **more):
    function = {"name": "add", "arguments": "{}"}
    return {
        "role": "assistant",
        "tool_calls": [{"id": i, "function": function} for i in ids],
        **more,
    }


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": "four"}


def reciting(folder, pieces, special=True):
    tokenizer = byte_tokenizer()
    for piece in pieces:
        tokenizer.add_tokens([piece], special_tokens=special and "tool" in piece.lower())
    return running(write_reciting(folder, tokenizer, pieces), "llm/v1/chat", truncation="left")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with reciting(tmp_path_factory.mktemp("chat"), [BODY]) as scorer:
        yield scorer


@pytest.fixture
def prompt(chat):
    def render(template, turns, tools=TOOLS):
        chat.task.services.generator.renderer.tokenizer.chat_template = template
        (job,) = chat.task.begin({"messages": turns, "tools": tools}, chat.defaults).jobs
        return chat.task.services.generator.renderer.backend.decode(job.request.tokens)

    return render


@pytest.mark.parametrize(
    ("pieces", "special", "content", "calls"),
    [
        (["Wait.", "<tool_call>", BODY, "</tool_call>", " Done."], True, "Wait. Done.", 1),
        (["Wait.", "[TOOL_CALLS]", f"[{BODY}, {BODY}]"], True, "Wait.", 2),
        (["<tool_call>", BODY], True, None, 1),
        (["Wait.", "<tool_call>", "no", "</tool_call>"], True, "Wait.<tool_call>no</tool_call>", 0),
        ([f"<tool_call>{BODY}</tool_call>", "<tool_call>{"], False, "<tool_call>{", 1),
    ],
)
def test_tags_are_seen_when_they_are_special_tokens(tmp_path, pieces, special, content, calls):
    request = {"messages": [user("Add.")], "tools": TOOLS}
    with reciting(tmp_path, pieces, special) as scorer:
        model = stoker.Model(scorer)
        message = model.predict(request)["choices"][0]["message"]
        deltas = [chunk["choices"][0]["delta"] for chunk in model.predict_stream(request)]
        plain = model.predict(request | {"tool_choice": "none"})["choices"][0]["message"]
    assert (message["content"], len(message.get("tool_calls", []))) == (content, calls)
    assert "".join(delta.get("content", "") for delta in deltas) == (content or "")
    assert sum("id" in call for delta in deltas for call in delta.get("tool_calls", [])) == calls
    assert ("tool" in plain["content"].lower()) != special


@pytest.mark.parametrize("content", [{"content": None}, {}])
@pytest.mark.parametrize(
    "body",
    [
        "{% if m.content is string %}{{ m.content }}{% else %}" + CALLS + "{% endif %}",
        "{{ '' + m.content }}" + CALLS,
    ],
)
def test_a_turn_of_calls_alone_is_never_lost(prompt, body, content):
    turns = [user("Add."), calling("x", **content), result("x")]
    assert prompt(NATIVE.replace("BODY", body), turns) == "1[user]Add.[assistant]x=add[tool]four"


@pytest.mark.parametrize("knows_tools", [True, False])
def test_calls_that_a_template_would_skip_become_text(prompt, knows_tools):
    body = "{% if m.content is none %}" + CALLS + "{% else %}{{ '' + m.content }}{% endif %}"
    template = NATIVE.replace("BODY", body).replace("tools", "tools" if knows_tools else "other")
    text = prompt(template, [user("Add."), calling("x"), result("x")], [])
    assert '[assistant]<tool_call>{"name": "add"' in text


def test_a_template_that_knows_only_calls_writes_them_itself(prompt):
    template = NATIVE.replace("BODY", "{{ m.content }}" + CALLS).replace("tools", "other")
    assert "[assistant]x=add[tool]" in prompt(template, [user("a"), calling("x"), result("x")], [])


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("calls", [[], None])
def test_no_calls_is_the_same_as_no_key(prompt, calls, tools):
    body = "{% if 'tool_calls' in m %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
    turns = [user("a"), {"role": "assistant", "content": "b", "tool_calls": calls}, user("c")]
    assert prompt(NATIVE.replace("BODY", body), turns, tools).endswith("[assistant]b[user]c")


@pytest.mark.parametrize(("template", "length"), [(SHORT_IDS, 9), (TEMPLATE, 29)])
def test_our_call_ids_can_come_back(chat, prompt, template, length):
    prompt(template, turns := [user("Add.")])
    reply = stoker.Model(chat).predict({"messages": turns, "tools": TOOLS})["choices"][0]["message"]
    id = reply["tool_calls"][0]["id"]
    assert len(id) == length
    assert prompt(SHORT_IDS, [*turns, reply, result(id)]).count(id[-9:]) == 2


@pytest.mark.parametrize(
    "template", [ALTERNATING, ALTERNATING.replace("messages", "messages if m.role != 'system'")]
)
def test_tools_need_no_system_turn_and_keep_roles_alternating(prompt, template):
    turns = [user("Add."), calling("x", "y"), result("x"), result("y"), user("And?")]
    text = prompt(template, turns)
    assert text.startswith("[user]You can call these functions")
    assert text.endswith("[user]" + "<tool_response>four</tool_response>\n" * 2 + "And?")


def test_truncation_spares_tools_that_are_described_in_a_question(prompt):
    text = prompt(ALTERNATING, [user("START" + "x" * 3000 + "END")])
    assert json.dumps(TOOLS) in text
    assert ("START" in text, text.endswith("END")) == (False, True)


@pytest.mark.parametrize(
    ("template", "turns", "reason"),
    [
        (ALTERNATING, [{"role": "system", "content": "a"}, user("b")], "must alternate"),
        (ALTERNATING, [user("a"), user("b")], "must alternate"),
        (ALTERNATING, [user("a"), calling("x"), result("x"), user("b"), user("c")], "alternate"),
        (SHORT_IDS, [user("a"), calling("mine"), result("mine")], "bad id"),
    ],
)
def test_a_turn_of_the_callers_own_is_the_callers_error(prompt, template, turns, reason):
    with pytest.raises(stoker.InputError, match=f"template refused.*{reason}"):
        prompt(template, turns)
