"""A client's habits are not errors. Each request here must get the answer of its plain form."""

import json

import openai
import pytest

from tests.support.chat_models import TOOLS

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = dict.fromkeys(range(64, 70), 8)
STOPS_SOON = {"logit_bias": LETTERS | {258: 6}, "temperature": 1, "seed": 3, "max_tokens": None}


def reply(server, **fields):
    status, body = server.fetch(
        PATH, {"messages": HELLO, "temperature": 0, "max_tokens": 12, "logprobs": True} | fields
    )
    assert status == 200, body
    return body["choices"], body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]


def tool_with(schema, strict=False):
    parameters = {"type": "object", "properties": {"to": schema}, "required": ["to"], "additionalProperties": False}
    return {"type": "function", "function": {"name": "mail.send", "parameters": parameters, "strict": strict}}


@pytest.mark.parametrize(
    "unset",
    [
        {"max_tokens": -1},
        {"n_predict": -1},
        {"num_predict": -2},
        {"top_k": -2},
        {"repeat_penalty": 9, "repeat_last_n": 0},
        {"guided_json": "", "guided_choice": [], "tool_choice": "", "structured_outputs": {"json": None}},
        {"length_penalty": 1.1, "think": {"type": "adaptive"}, "reasoning_effort": "High"},
        {"repeat_penalty": 0},
        {"stop": ""},
        {"stop": [""]},
        {"response_format": {}},
        {"tools": []},
        {"verbosity": "low"},
        {"stop": [f"stop {number}" for number in range(17)]},
        {"mirostat": 0, "typical_p": 1, "best_of": 1},
    ],
    ids=str,
)
def test_a_value_that_asks_for_nothing_changes_nothing(server, unset):
    assert reply(server, **STOPS_SOON | unset) == reply(server, **STOPS_SOON)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 9}, {"repetition_penalty": 9}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"logit_bias": [[70, 100]]}, {"logit_bias": {70: 100}}),
        ({"enable_thinking": "false"}, {"reasoning_effort": "none"}),
        ({"format": {"const": 7}, "response_format": {"type": "text"}}, {"json_schema": {"const": 7}}),
        ({"think": False}, {"reasoning_effort": "none"}),
        ({"guided_json": {"const": 7}}, {"response_format": {"type": "json_schema", "schema": {"const": 7}}}),
    ],
    ids=str,
)
def test_other_servers_names_are_honoured(server, theirs, ours):
    assert reply(server, **theirs) == reply(server, **ours) != reply(server)


def test_stop_token_ids_end_the_answer_once_min_tokens_have_come(server):
    fields = {"logit_bias": {70: 100, 71: 50}, "stop_token_ids": [70]}
    for least, content in ((0, ""), (3, "hhh")):
        [choice], *_ = reply(server, min_tokens=least, **fields)
        assert (choice["message"]["content"], choice["finish_reason"]) == (content, "stop")


def test_a_model_with_no_setting_for_reasoning_ignores_the_effort(locked):
    assert reply(locked, reasoning_effort="high") == reply(locked, reasoning_effort="none") == reply(locked)


@pytest.mark.parametrize(
    ("sent", "read"),
    [("a\ud83d", "a\ufffd"), ("\ude00a", "\ufffda"), ("\ud83d🦭", "\ufffd🦭"), ("\\ud83d\ud83d", "\\ud83d\ufffd")],
    ids=ascii,
)
def test_half_a_surrogate_pair_is_the_replacement_character(server, sent, read):
    first, second = (reply(server, messages=[{"role": "user", "content": text}]) for text in (sent, read))
    assert first == second


@pytest.mark.parametrize("arguments", ['{"name": "ott', "[1]", "null", "otters"])
def test_a_past_call_with_broken_arguments_reaches_the_prompt(server, arguments):
    def prompt_tokens(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Bad."}]
        return reply(server, messages=HELLO + turns, tools=TOOLS)[1]

    assert prompt_tokens(arguments) > prompt_tokens("{}") + len(arguments)


def test_a_history_is_the_same_however_loosely_it_is_written(server):
    def history(call, content, result):
        past = {"role": "assistant", "content": content, "tool_calls": [call]}
        return [*HELLO, past, {"role": "tool", "tool_call_id": call["id"], "content": result}]

    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"zone": "\ufffd"}'}}
    loose = {"id": 1, "type": "", "name": "time", "arguments": '{"zone": "\\ud83d"}'}
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Wait."}]
    plain = reply(server, messages=history(call, "Wait.", '{"hour": 9}'))
    assert reply(server, messages=history(loose, parts, {"hour": 9})) == plain


def test_reasoning_in_the_history_is_accepted(server):
    past = {"role": "assistant", "content": "Hi."}
    assert reply(server, messages=[past | {"reasoning": "Hm."}, *HELLO]) == reply(server, messages=[past, *HELLO])


def test_a_json_schema_format_without_a_schema_asks_for_an_object(server):
    unnamed = {"type": "json_schema", "json_schema": {"name": "answer"}}
    assert reply(server, response_format=unnamed) == reply(server, response_format={"type": "json_object"})


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "string", "maxLength": 4, "pattern": r"^(?!\.)[a-z.]+$"}, "pattern"),
        ({"type": "array", "maxItems": 2, "items": {"type": "boolean"}, "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_only_in_a_strict_tool(server, schema, keyword):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none", "max_tokens": 200}
    [call] = server.chat(tools=[tool_with(schema)], **options).choices[0].message.tool_calls
    assert len(json.loads(call.function.arguments)["to"]) <= 4
    with pytest.raises(openai.BadRequestError, match=rf"mail\.send.*{keyword}"):
        server.chat(tools=[tool_with(schema, strict=True)], **options)


def test_a_stop_string_may_be_a_special_token(server):
    done = server.complete(logit_bias={257: 100}, stop=["<|im_start|>"], max_tokens=9)
    assert (done.choices[0].finish_reason, done.usage.completion_tokens) == ("stop", 1)
