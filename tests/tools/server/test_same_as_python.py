"""Python and HTTP are two doors to one generation layer."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_forward import Engine, InputError
from tests.support.chat_models import TOOLS, WEATHER

TEXTS = st.text("ab <|>_imend\né🦭", min_size=1, max_size=12)
CONTENTS = TEXTS | st.lists(st.builds(lambda text: {"type": "text", "text": text}, TEXTS), min_size=1, max_size=2)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "user", "system", "assistant"]), "content": CONTENTS}
)
# The tiny model writes random bytes, so these tilt it towards letters, or towards ending its turn.
BIASES = [dict.fromkeys(range(64, 70), 6), {258: 4}]
OPTIONS = st.fixed_dictionaries(
    {"max_tokens": st.integers(0, 90), "temperature": st.sampled_from([0, 0.7, 1.5]), "seed": st.integers(0, 9)},
    optional={
        "top_k": st.integers(0, 9),
        "top_p": st.sampled_from([0.3, 1]),
        "min_p": st.just(0.1),
        "repetition_penalty": st.just(1.3),
        "presence_penalty": st.just(1),
        "min_tokens": st.integers(0, 9),
        "logit_bias": st.sampled_from(BIASES),
        "stop": st.lists(st.sampled_from(["a", "bc", "<|im_start|>"]), max_size=2),
        "tools": st.sampled_from([TOOLS, TOOLS[:1]]),
        "tool_choice": st.sampled_from(["auto", "none", "required"]),
        "reasoning_effort": st.sampled_from(["none", "high"]),
    },
)


@pytest.fixture(scope="module")
def engine(babbler):
    with Engine.load(babbler, backend="cpu") as loaded:
        yield loaded


def through_python(engine, messages, options, schema):
    try:
        done = engine.generate(messages, schema=schema, logprobs=2, **options)
    except InputError as error:
        return str(error), None
    calls = [(call.name, call.arguments) for call in done.tool_calls]
    summary = done.text, done.reasoning, calls, done.finish_reason, done.prompt_tokens, len(done.ids)
    return summary, [each.logprob for each in done.logprobs]


def through_http(server, messages, options, schema):
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}} if schema else None
    fields = {"messages": messages, "response_format": shape, "logprobs": True, "top_logprobs": 2, **options}
    status, body = server.fetch("/v1/chat/completions", fields)
    if status == 400:
        return body["error"]["message"], None
    [choice], usage = body["choices"], body["usage"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or []]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    texts = message["content"] or "", message.get("reasoning_content") or ""
    summary = *texts, calls, choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]
    return summary, [each["logprob"] for each in choice["logprobs"]["content"]]


@settings(max_examples=80)
@given(st.lists(MESSAGES, min_size=1, max_size=3), OPTIONS, st.sampled_from([None, None, WEATHER, {"type": "string"}]))
def test_a_request_gets_the_same_answer_or_the_same_refusal(server, engine, messages, options, schema):
    ours, our_logprobs = through_python(engine, messages, options, schema)
    theirs, their_logprobs = through_http(server, messages, options, schema)
    assert ours == theirs
    if their_logprobs:  # HTTP leaves out those of an end token and of a stop string
        assert their_logprobs == our_logprobs[: len(their_logprobs)]
