import math

import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from npu_forward import Engine
from tests.support.tiny import random_ids

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100), "frequency_penalty": 1}  # a to z


@pytest.fixture(scope="module")
def engine(babbler):
    with Engine.load(babbler, backend="cpu", threads=1) as loaded:
        yield loaded


def joined(chunks, index=0):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices if choice.index == index)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.8, "seed": 3, "top_p": 0.9, "top_k": 40, "min_p": 0.02},
        {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"temperature": 0, "logit_bias": {70: 100}},
    ],
)
def test_a_completion_equals_the_python_apis(server, engine, options):
    expected = engine.generate("Once", max_tokens=30, **options)
    reply = server.complete("Once", max_tokens=30, extra_body=options)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, len(expected.ids))


def test_replies_fit_openais_schema(server):
    chat = {"messages": HELLO, "max_tokens": 4, "logprobs": True, "top_logprobs": 2, **LETTERS}
    whole = server.fetch("/v1/chat/completions", chat)[1]
    assert ChatCompletion.model_validate(whole, strict=True).model == "tiny"
    assert whole["timings"]["predicted_per_second"] > 0
    Completion.model_validate(server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 4})[1], strict=True)
    text = server.fetch("/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}})[1]
    *events, done = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    chunks = [ChatCompletionChunk.model_validate_json(each, strict=True) for each in events]
    assert done == "[DONE]" and chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.usage for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    assert chunks[-1].choices == [] and chunks[-1].usage.completion_tokens == 4
    assert chunks[-2].choices[0].finish_reason == "length"


def test_the_model_is_listed(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another/model")


def test_seeded_choices_differ_repeat_and_stream_alike(server):
    options = {"n": 3, "temperature": 1, "seed": 7, "max_tokens": 20, **LETTERS}
    reply, chunks = server.chat(**options), list(server.chat(stream=True, **options))
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3 and texts == [joined(chunks, index) for index in range(3)]
    assert server.chat(**options | {"n": 1}).choices[0].message.content == texts[0]
    assert reply.usage.completion_tokens == 60


def test_every_form_of_prompt(server, engine):
    def texts(prompt, **options):
        return [choice.text for choice in server.complete(prompt, max_tokens=8, **options).choices]

    one, two = texts("one"), texts("two")
    assert texts(engine.encode("one")) == one != two
    assert texts(["one", "two"]) == texts([engine.encode("one"), engine.encode("two")]) == one + two
    assert texts(["one", "two"], n=2) == one * 2 + two * 2


def test_every_form_of_content(server):
    def answer(role, content):
        reply = server.chat([{"role": role, "content": content}, *HELLO], max_tokens=8, logprobs=True)
        return reply.choices[0].logprobs

    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    assert answer("system", "Be\nbrief") == answer("system", parts) == answer("developer", "Be\nbrief")
    assert answer("assistant", "No") == answer("assistant", [{"type": "refusal", "refusal": "No"}])


def test_echo_scores_the_prompt_as_the_logits_do_even_when_it_is_cached(server, engine):
    text = "The quick brown fox jumps over the lazy dog. " * 8
    ids = engine.encode(text)
    logits = engine.logits(ids).astype(np.float64)
    expected = logits[np.arange(len(ids) - 1), ids[1:]] - np.log(np.exp(logits[:-1]).sum(axis=1))
    for prompt in (text, ids):
        [choice] = server.complete(prompt, echo=True, logprobs=1, max_tokens=0).choices
        assert choice.text == text == "".join(choice.logprobs.tokens)
        assert choice.logprobs.text_offset == list(range(len(text)))
        assert choice.logprobs.token_logprobs[0] is None
        np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected, atol=1e-5)
    streamed = server.complete(text, echo=True, max_tokens=5, stream=True, **LETTERS)
    plain = server.complete(text, max_tokens=5, **LETTERS)
    assert "".join(chunk.choices[0].text for chunk in streamed) == text + plain.choices[0].text


def test_chat_logprobs_rank_the_alternatives_and_stream_alike(server):
    options = {"max_tokens": 12, "logprobs": True, "top_logprobs": 5, "extra_body": {"ignore_eos": True}}
    entries = server.chat(**options).choices[0].logprobs.content
    streamed = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **options)]
    assert len(entries) == 12 and entries == [entry for each in streamed if each for entry in each.content]
    for entry in entries:
        top = [each.logprob for each in entry.top_logprobs]
        assert top == sorted(top, reverse=True) and len(top) == 5 and sum(map(math.exp, top)) < 1
        assert (entry.bytes, entry.logprob) == (entry.top_logprobs[0].bytes, top[0])


def test_nothing_of_a_stop_string_leaks(server):
    options = {"max_tokens": 60, "logprobs": True, **LETTERS}
    whole = server.chat(**options).choices[0].message.content
    stop = whole[21:30]
    expected = whole[: whole.index(stop)]
    reply = server.chat(stop=[stop, whole[3:8] + "!"], **options)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == expected
    assert reply.usage.completion_tokens == len(expected) + 9
    assert joined(server.chat(stop=stop, stream=True, **options)) == expected
    assert server.chat(stop=whole[-4:] + "!", **options).choices[0].message.content == whole


def test_a_stop_string_stops_the_engine_too(server):
    server.complete(logit_bias={"64": 100}, stop="aaa")
    server.wait_for(running=0)


def test_the_templates_end_of_turn_ends_the_answer(server):
    reply = server.chat(logit_bias={"258": 100}, max_tokens=5)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def test_an_overflow_is_refused_with_both_counts(locked):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=r"65 tokens.*64") as refusal:
            locked.complete(random_ids(65), stream=stream)
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="at least"):
        locked.chat("word " * 1_000_000)


@pytest.mark.parametrize(("length", "options"), [(60, {"max_tokens": 50}), (3, {}), (64, {})])
def test_only_the_context_caps_an_answer(locked, length, options):
    reply = locked.complete(random_ids(length), extra_body={"ignore_eos": True}, **options)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (64 - length, "length")


def test_harmless_fields_and_nulls_are_ignored(server):
    extras = {"user": "u", "store": False, "novel": 1, "stop": None, "n": None, "typical_p": 1.0, "tools": []}
    assert server.chat(max_tokens=6, extra_body=extras).choices == server.chat(max_completion_tokens=6).choices


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"n": 17}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"stop": [1]}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"mirostat": 2}, "mirostat"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [-1]}, "-1"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": ["a"] * 21}, "21"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(server, fields, named):
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    status, body = server.fetch(path, {"messages": HELLO, "stream": True, "max_tokens": 1} | fields)
    assert status == 400 and named in body["error"]["message"]
    assert body["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"seed": NaN}'])
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert server.fetch("/v1/completions", body)[0] == 400


def test_a_wrong_path_or_method_has_the_error_shape(server):
    assert [(status, list(body)) for status, body in map(server.fetch, ["/v2", "/v1/completions"])] == [
        (404, ["error"]),
        (405, ["error"]),
    ]
