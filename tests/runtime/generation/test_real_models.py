"""What only a model that understands the request can show."""

import pytest

from npu_forward import Engine, ToolCall

pytestmark = pytest.mark.hub


def asking(text):
    return [{"role": "user", "content": text}]


def object_of(required, **kinds):
    return {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in kinds.items()},
        "required": required,
    }


def tool(name, description, parameters):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = tool("get_weather", "Get the current weather for a city.", object_of(["city"], city="string"))
REPORT = object_of(["summary"], summary="string") | {"additionalProperties": False}


@pytest.fixture(scope="module")
def granite():
    with Engine.load("ibm-granite/granite-3.1-1b-a400m-instruct") as engine:
        yield engine


def test_with_a_schema_the_model_first_calls_and_then_answers_in_its_shape(granite):
    messages, options = asking("Get the current weather for Paris."), {"tools": [WEATHER], "schema": REPORT}
    [call] = granite.generate(messages, max_tokens=200, **options).tool_calls
    assert call == ToolCall("get_weather", {"city": "Paris"})
    made = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    messages += [{"role": "assistant", "tool_calls": [made]}]
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"}]
    assert "Sunny" in granite.generate(messages, max_tokens=200, **options).parsed["summary"]


def test_an_optional_argument_is_not_lost_for_coming_late(granite):
    search = tool("search", "Look up a query.", object_of(["query"], limit="integer", query="string"))
    messages = asking("Look up the query otters, with limit 3.")
    done = granite.generate(messages, tools=[search], tool_choice="required", max_tokens=200)
    assert done.tool_calls == [ToolCall("search", {"query": "otters", "limit": 3})]


def test_the_assistants_own_words_go_on():
    messages = [*asking("Count to ten in words."), {"role": "assistant", "content": "one, two, three,"}]
    with Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        assert engine.generate(messages, max_tokens=4).text == " four, five,"
