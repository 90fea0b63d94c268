"""A streamed tool round trip through each official SDK, configured by the environment alone."""

import json

import anthropic
import openai

PROMPT = 'call add {"a": 19, "b": 23}'
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
}


def with_anthropic() -> str:
    client = anthropic.Anthropic()
    messages = [{"role": "user", "content": PROMPT}]
    tools = [{"name": "add", "input_schema": SCHEMA}]

    def turn():
        with client.messages.stream(
            model="demo-1", max_tokens=256, tools=tools, messages=messages
        ) as stream:
            return "".join(stream.text_stream), stream.get_final_message()

    _, asked = turn()
    call = next(block for block in asked.content if block.type == "tool_use")
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": f"sum={sum(call.input.values())}",
    }
    messages.append({"role": "assistant", "content": asked.content})
    messages.append({"role": "user", "content": [result]})
    return turn()[0]


def with_openai() -> str:
    client = openai.OpenAI()
    messages = [{"role": "user", "content": PROMPT}]
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]

    def turn():
        with client.chat.completions.stream(
            model="demo-1", tools=tools, messages=messages
        ) as stream:
            return stream.get_final_completion().choices[0].message

    asked = turn()
    call = asked.tool_calls[0]
    total = sum(json.loads(call.function.arguments).values())
    messages.append(asked)
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"sum={total}"})
    return turn().content


print(json.dumps({"anthropic": with_anthropic(), "openai": with_openai()}))
