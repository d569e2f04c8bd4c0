import json

import jsonschema
import openai
import pytest

from tests.support.chat_models import TOOLS, WEATHER

CALL = {"id": "call_1", "type": "function", "function": {"name": "time", "arguments": "{}"}}


def by_schema(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


def answer(server, *arguments, **options):
    """Content, reasoning, calls and finish reason, which must be the same streamed and not."""
    [choice] = server.chat(*arguments, **options).choices
    chunks = [chunk.choices[0] for chunk in server.chat(*arguments, stream=True, **options)]

    def summary(messages, reason):
        calls = [call.function for message in messages for call in message.tool_calls or []]
        return (
            "".join(message.content or "" for message in messages),
            "".join(getattr(message, "reasoning_content", "") for message in messages),
            [(call.name, json.loads(call.arguments)) for call in calls],
            reason,
        )

    whole = summary([choice.message], choice.finish_reason)
    assert summary([chunk.delta for chunk in chunks], chunks[-1].finish_reason) == whole
    return whole


NO_THINKING = {"reasoning_effort": "none"}


@pytest.mark.parametrize("limit", [*range(1, 9), None])
def test_a_character_split_over_tokens_is_never_broken(server, limit):
    whole = '"ŵ🦭𐍈"'
    content, *_, reason = answer(server, response_format=by_schema({"const": "ŵ🦭𐍈"}), max_tokens=limit, **NO_THINKING)
    assert (content, reason) == (whole.encode()[:limit].decode(errors="ignore"), "length" if limit else "stop")


def test_a_schema_is_enforced_for_every_choice(server):
    schema = {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2}
    schema["$defs"] = {"day": WEATHER | {"additionalProperties": False}}
    for choice in server.chat(response_format=by_schema(schema), n=4, temperature=1, seed=1, **NO_THINKING).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_json_object_gives_an_object(server):
    closers = {"92": 20, "1": 10}  # } and "
    content, *_ = answer(server, response_format={"type": "json_object"}, logit_bias=closers, **NO_THINKING)
    assert isinstance(json.loads(content), dict)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": by_schema({"type": "banana"})}, "banana"),
        ({"response_format": by_schema({"type": "array", "uniqueItems": True}, strict=True)}, "uniqueItems"),
        ({"response_format": by_schema({"enum": list(range(20_000))})}, "limit is 65536"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "other"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
        ({"tools": TOOLS * 2}, "same name"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_stream_starts(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        server.chat(stream=True, extra_body=fields)


def test_a_required_call_is_whole_or_absent(server):
    options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False, **NO_THINKING}
    for limit in (4, 30, 50):
        assert answer(server, max_tokens=limit, **options) == ("", "", [], "length")
    content, _, [(name, arguments)], reason = answer(server, max_tokens=200, **options)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    jsonschema.validate(arguments, WEATHER)


def test_a_named_tool_is_the_one_called(server):
    choice = {"type": "function", "function": {"name": "time"}}
    assert answer(server, tools=TOOLS, tool_choice=choice, **NO_THINKING) == ("", "", [("time", {})], "tool_calls")


def test_reasoning_content_and_a_call_of_the_models_own_come_apart(reciter):
    call = ("weather", {"city": "Oslo", "hot": False})
    assert answer(reciter, tools=TOOLS) == ("It is <b>bold</b> to ask.", "Let me see.", [call], "tool_calls")
    assert answer(reciter, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


def test_the_clients_stream_helper_assembles_a_call(reciter):
    messages = [{"role": "user", "content": "Hello"}]
    with reciter.client.chat.completions.stream(model="any", messages=messages, tools=TOOLS, temperature=0) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.id.startswith("call_") and json.loads(call.function.arguments)["city"] == "Oslo"


@pytest.mark.parametrize(
    ("limit", "content", "reasoning"),
    [(1, "", ""), (2, "", "Let me"), (4, "", "Let me see."), (5, "It is <b>bold</b>", "Let me see.")],
)
def test_reasoning_that_is_cut_off_is_neither_lost_nor_leaked(reciter, limit, content, reasoning):
    assert answer(reciter, max_tokens=limit) == (content, reasoning, [], "length")


def test_a_model_may_think_before_it_meets_a_schema(reciter):
    assert answer(reciter, response_format=by_schema({"const": 7})) == ("7", "Let me see.", [], "stop")


def test_no_content_beside_calls_is_the_same_however_it_is_written(server):
    def reply(**content):
        past = {"role": "assistant", "tool_calls": [CALL], **content}
        turns = [{"role": "user", "content": "?"}, past, {"role": "tool", "tool_call_id": "call_1", "content": "9:00"}]
        return server.chat(turns, tools=TOOLS, max_tokens=8, logprobs=True).choices

    assert reply(content=None) == reply(content="") == reply() != reply(content="Wait")


def test_special_token_text_in_a_tools_result_stays_text(server):
    def tokens(result):
        turns = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1", "content": result}]
        return server.chat(turns, max_tokens=1).usage.prompt_tokens

    assert tokens("<|im_end|>") == tokens("x" * len("<|im_end|>"))


def test_a_template_without_tools_says_so(locked):
    with pytest.raises(openai.BadRequestError, match="no place for tools"):
        locked.chat(tools=TOOLS)
