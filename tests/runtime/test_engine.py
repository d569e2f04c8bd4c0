"""The Python API."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from npu_forward import ForwardError, InputError
from tests.support import tiny

LETTERS = {"logit_bias": dict.fromkeys(range(64, 90), 20), "temperature": 1, "seed": 1, "max_tokens": 40}
CHAT = [{"role": "user", "content": "Hello"}]


def test_greedy_generation_follows_the_logits(load):
    engine, prompt = load(), tiny.random_ids(20)
    done = engine.generate(prompt, max_tokens=30, ignore_eos=True)
    assert done.ids == engine.logits(prompt + done.ids)[19:-1].argmax(axis=1).tolist()
    assert (done.finish_reason, done.prompt_tokens) == ("length", 20)


def test_every_form_of_prompt_and_call_agrees(load):
    engine = load()
    text = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    prompts = [CHAT, text, engine.encode(text), np.array(engine.encode(text))]
    expected = engine.generate(CHAT, **LETTERS).text
    assert len(expected) == 40
    assert [done.text for done in engine.generate_batch(prompts, **LETTERS)] == [expected] * 4
    assert "".join(engine.stream(CHAT, **LETTERS)) == expected


def test_threads_and_interleaved_streams_get_the_answers_they_would_alone(load):
    engine, prompts = load(), [tiny.random_ids(length, length) for length in (3, 40, 300, 17)]
    expected = [engine.generate(prompt, **LETTERS).text for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: engine.generate(prompt, **LETTERS).text, prompts)) == expected
    streams = [engine.stream(prompt, **LETTERS) for prompt in prompts]
    firsts = [next(stream) for stream in streams]
    assert [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)] == expected


def test_an_abandoned_stream_returns_its_pages(load):
    engine = load(prefix_cache_mb=0)
    stream = engine.stream(CHAT, **LETTERS)
    next(stream)
    stream.close()
    assert not engine.batcher.is_busy
    assert engine.batcher.forward.pool.used == 0


def test_a_stop_string_ends_the_text_before_it(load):
    engine = load()
    whole = engine.generate(CHAT, **LETTERS).text
    done = engine.generate(CHAT, stop=whole[11:20], **LETTERS)
    assert (done.text, done.finish_reason, len(done.ids)) == (whole[:11], "stop", 20)


@pytest.mark.parametrize("end_token", [256, 258], ids=["from the config", "from the template"])
def test_an_end_token_stops_unless_ignored(load, end_token):
    engine = load()
    done = engine.generate(CHAT, logit_bias={end_token: 99})
    assert (done.ids, done.text, done.finish_reason) == ([end_token], "", "stop")
    assert engine.generate(CHAT, logit_bias={end_token: 99}, ignore_eos=True, max_tokens=3).ids == [end_token] * 3


@pytest.mark.parametrize(("length", "max_tokens", "generated"), [(60, 50, 4), (60, None, 4), (64, 5, 0), (9, 0, 0)])
def test_the_context_and_max_tokens_cap_the_answer(load, length, max_tokens, generated):
    done = load(ctx_size=64).generate(tiny.random_ids(length), max_tokens=max_tokens, ignore_eos=True)
    assert (len(done.ids), done.finish_reason) == (generated, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ("", "empty"),
        ([1, 259], "259 is out of range"),
        ([-1], "-1 is out of range"),
        ([1] * 65, "65 tokens.*64"),
        ([1.5], "token ids or chat messages"),
        (["a", "b"], "generate_batch"),
        (None, "not NoneType"),
        ("\udcff", "UTF-8"),
    ],
)
def test_a_bad_prompt_is_refused_and_leaves_nothing_queued(load, prompt, message):
    engine = load(ctx_size=64)
    with pytest.raises(InputError, match=message):
        engine.generate_batch([[1], prompt])
    with pytest.raises(InputError, match=message):
        engine.logits(prompt)
    assert not engine.batcher.is_busy


def test_a_closed_engine_says_so(load):
    engine = load()
    engine.close()
    with pytest.raises(ForwardError, match="closed"):
        engine.generate([1])
