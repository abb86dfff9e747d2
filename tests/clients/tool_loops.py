"""A loop of tool calls over several turns, for each client that has one.

The model is made for it. With the choice left to it, it reasons and asks for the weather in Oslo,
then in Rome, and then answers. It writes its calls in XML, and goes on only when the result of the
last one has reached its prompt.
"""

import torch

from tests.support.reply_formats import FAMILIES
from tests.support.tiny import byte_tokenizer, tiny_model

ANSWER = "Rome is warmer."
_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n<parameter=days>\n"
# Each token is followed by the next. The prompt ends with the first, which tells the progress.
_SCRIPTS = [
    ["(0)", "<think>Oslo first.</think>", _CALL.format("Oslo"), "1\n</parameter>\n</function>"],
    ["(1)", "<think>Now Rome.</think>", _CALL.format("Rome"), "2\n</parameter>\n</function>"],
    ["(2)", "<think>Compare.</think>", "Rome is", " warmer."],
]
_PROGRESS = (
    "{% set results = messages | selectattr('role', 'eq', 'tool') "
    "| map(attribute='content') | join %}"
    "{% if add_generation_prompt %}({{ ('3 degrees' in results) + ('18 degrees' in results) }})"
    "{% endif %}"
)


def write_caller(folder):
    tokenizer = byte_tokenizer(
        FAMILIES["Qwen3.5"].template.replace("<think>\n{% endif", "{% endif")
    )
    tokenizer.chat_template += _PROGRESS
    tokenizer.add_tokens([token for script in _SCRIPTS for token in script])
    model = tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=4096)
    layer, table, head = model.model.layers[0], model.model.embed_tokens, model.lm_head
    with torch.no_grad():
        for module in (layer.self_attn.o_proj, layer.mlp.down_proj, table, head):
            module.weight.zero_()
        directions = iter(range(table.embedding_dim))
        for ids in map(tokenizer.convert_tokens_to_ids, _SCRIPTS):
            for token, following in zip(ids, [*ids[1:], tokenizer.eos_token_id], strict=True):
                direction = next(directions)
                table.weight[token, direction], head.weight[following, direction] = 1, 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def finished(output):
    return output.splitlines() == ["Oslo 1", "Rome 2", ANSWER]


_SHARED = """
import asyncio, json, os

url, question = "http://127.0.0.1:5004", "Is Oslo or Rome warmer?"
os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused"}
os.environ |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "unused"}

def weather(city: str, days: int) -> str:
    'Get the weather in a city.'
    print(city, repr(days))
    return {"Oslo": "3 degrees", "Rome": "18 degrees"}[city]

schema = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
function = {"name": "weather", "parameters": schema}
messages = [{"role": "user", "content": question}]

def chat_loop(complete):
    for _ in range(3):
        reply = complete(messages=messages, tools=[{"type": "function", "function": function}])
        messages.append(message := reply.choices[0].message)
        for call in message.tool_calls or []:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(message.content)
"""
_LOOPS = {
    "OpenAI chat": """
import openai
chat_loop(lambda **fields: openai.chat.completions.create(model="m", **fields))
""",
    "OpenAI Responses": """
import openai
for _ in range(3):
    tools = [{"type": "function", **function}]
    with openai.responses.stream(model="m", input=messages, tools=tools) as stream:
        response = stream.get_final_response()
    messages += response.output
    for call in (item for item in response.output if item.type == "function_call"):
        result = weather(**json.loads(call.arguments))
        messages.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
print(response.output_text)
""",
    "Anthropic": """
import anthropic
runner = anthropic.Anthropic().beta.messages.tool_runner(
    model="m", max_tokens=99, messages=messages, tools=[anthropic.beta_tool(weather)], stream=True,
    max_iterations=3,
)
print(runner.until_done().content[-1].text)
""",
    "LiteLLM": """
import litellm
chat_loop(lambda **fields: litellm.completion("openai/m", api_base=f"{url}/v1", **fields))
""",
    "LiteLLM to Messages": """
import litellm
litellm.suppress_debug_info = True
chat_loop(lambda **fields: litellm.completion("anthropic/m", api_base=url, max_tokens=99, **fields))
""",
    "Hugging Face Hub": """
from huggingface_hub import InferenceClient
chat_loop(InferenceClient(base_url=f"{url}/v1", api_key="unused").chat_completion)
""",
    "LangChain": """
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
chat = ChatOpenAI(model="m").bind_tools([weather := tool(weather)])
for _ in range(3):
    first, *rest = chat.stream(messages)
    messages += [reply := sum(rest, first), *map(weather.invoke, reply.tool_calls)]
print(reply.content)
""",
    "LlamaIndex": """
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai_like import OpenAILike
llm = OpenAILike(model="m", api_base=f"{url}/v1", is_chat_model=True)
llm.is_function_calling_model = True
async def ask():
    print((await FunctionAgent(tools=[weather], llm=llm).run(question)).response.content)
asyncio.run(ask())
""",
    "OpenAI Agents": """
import agents
agent = agents.Agent("A", model="m", tools=[agents.function_tool(weather)])
print(agents.Runner.run_sync(agent, question).final_output)
""",
    "Pydantic AI": """
import pydantic_ai
print(pydantic_ai.Agent("openai:m", tools=[weather]).run_sync(question).output)
""",
}
LOOPS = {name: _SHARED + code for name, code in _LOOPS.items()}
