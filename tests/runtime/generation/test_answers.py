"""Tools, schemas, reasoning and endings, through the Python API."""

import asyncio
import json

import numpy as np
import pydantic
import pytest

from npu_forward import Completion, Engine, ForwardError, InputError, Text, ToolCall
from tests.support.chat_models import SCRIPT, TOOLS, write_reciter

CHAT = [{"role": "user", "content": "Hello"}]
CALL = ToolCall("weather", {"city": "Oslo", "hot": False})
SEVEN = {"const": 7}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with Engine.load(write_reciter(tmp_path_factory.mktemp("caller"), SCRIPT), backend="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It thinks and answers, and makes no call."""
    with Engine.load(write_reciter(tmp_path_factory.mktemp("talker"), SCRIPT[:6]), backend="cpu") as engine:
        yield engine


def test_reasoning_content_and_calls_come_apart(caller):
    done = caller.generate(CHAT, tools=TOOLS)
    assert (done.reasoning, done.text) == ("Let me see.", "It is <b>bold</b> to ask.")
    assert (done.tool_calls, done.finish_reason) == ([CALL], "tool_calls")


def test_parts_come_in_order_and_then_the_completion(caller):
    *texts, call, done = caller.stream_parts(CHAT, tools=TOOLS)
    assert [part.kind for part in texts] == ["reasoning", "reasoning", "content", "content"]
    assert all(isinstance(part, Text) for part in texts)
    assert isinstance(done, Completion)
    assert [call] == done.tool_calls == [CALL]


def test_a_schema_does_not_take_the_place_of_a_call(caller):
    done = caller.generate(CHAT, tools=TOOLS, schema=SEVEN)
    assert (done.tool_calls, done.text, done.parsed) == ([CALL], "", None)
    assert done.ids == caller.generate(CHAT, tools=TOOLS).ids


def test_a_call_is_made_however_much_comes_before_it(tmp_path):
    with Engine.load(write_reciter(tmp_path, ["Let me look. " * 80, *SCRIPT[6:]]), backend="cpu") as engine:
        assert engine.generate(CHAT, tools=TOOLS, schema=SEVEN).tool_calls == [CALL]


def test_a_call_that_is_cut_off_is_not_replaced_by_an_answer(caller):
    done = caller.generate(CHAT, tools=TOOLS, schema=SEVEN, max_tokens=8)
    assert (done.text, done.finish_reason) == ("", "length")


def test_beside_tools_a_schema_binds_an_answer_that_makes_no_call(talker):
    done = talker.generate(CHAT, tools=TOOLS, schema=SEVEN)
    assert (done.reasoning, done.text, done.parsed, done.finish_reason) == ("Let me see.", "7", 7, "stop")
    assert "".join(talker.stream(CHAT, tools=TOOLS, schema=SEVEN)) == "7"


@pytest.mark.parametrize("limit", range(1, 8))
def test_beside_tools_no_free_text_leaks_wherever_the_answer_is_cut_off(talker, limit):
    done = talker.generate(CHAT, tools=TOOLS, schema=SEVEN, max_tokens=limit)
    assert done.text in ("", "7")
    assert len(done.ids) <= limit


def test_a_pydantic_model_is_a_schema(talker):
    class Dice(pydantic.BaseModel):
        pips: int = pydantic.Field(ge=1, le=6)
        is_loaded: bool

    done = talker.generate(CHAT, schema=Dice)
    assert done.parsed == Dice(**json.loads(done.text))


def test_a_pydantic_validator_that_refuses_the_answer_is_named(talker):
    class Never(pydantic.BaseModel):
        is_set: bool

        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("no such thing")

    done = talker.generate(CHAT, schema=Never)
    with pytest.raises(ForwardError, match=r"Never.*no such thing"):
        _ = done.parsed


@pytest.mark.parametrize("keyword", [{"tools": TOOLS}, {"schema": SEVEN}])
def test_raw_text_cannot_have_tools_or_a_schema(talker, keyword):
    with pytest.raises(InputError, match="list of messages"):
        talker.generate("Hello", **keyword)


def test_a_stop_string_watches_the_content_and_not_the_reasoning(talker):
    done = talker.generate(CHAT, stop=["see", "bold"])
    assert (done.reasoning, done.text) == ("Let me see.", "It is <b>")


def test_a_stop_string_may_be_a_special_token(load):
    done = load().generate("Hello", logit_bias={257: 99}, stop="<|im_start|>", max_tokens=9)
    assert (done.ids, done.text, done.finish_reason) == ([257], "", "stop")


def test_text_parts_are_joined_by_a_newline(talker):
    parts = [{"type": "text", "text": "Name a"}, {"type": "text", "text": "river."}]
    joined = talker.encode([{"role": "user", "content": "Name a\nriver."}])
    assert talker.encode([{"role": "user", "content": parts}]) == joined


@pytest.mark.parametrize("begun", ["one, two, three,", "one, ", "one\n", "Hello"])
def test_a_last_message_of_the_assistants_goes_on(talker, begun):
    ids = talker.encode([*CHAT, {"role": "assistant", "content": begun}])
    assert ids == talker.encode(CHAT) + talker.encode(begun)


def test_an_empty_last_message_of_the_assistants_is_a_new_turn(talker):
    assert talker.encode([*CHAT, {"role": "assistant", "content": ""}]) == talker.encode(CHAT)


def test_a_schema_takes_up_from_what_the_assistant_has_begun(talker):
    done = talker.generate([*CHAT, {"role": "assistant", "content": '"aard'}], schema={"const": "aardvark"})
    assert done.text == 'vark"'


@pytest.mark.parametrize(("begun", "rest"), [("Here it is:", "[7]"), ("```json\n[", "7]"), ("\n[", "7]")])
def test_words_before_the_json_are_no_part_of_it(talker, begun, rest):
    done = talker.generate([*CHAT, {"role": "assistant", "content": begun}], schema={"const": [7]})
    assert "".join(done.text.split()) == rest


def test_reasoning_that_the_assistant_has_begun_goes_on_as_reasoning(talker):
    done = talker.generate([*CHAT, {"role": "assistant", "content": "<think>"}])
    assert (done.reasoning, done.text) == ("Let me see.", talker.generate(CHAT).text)


def test_only_an_uncapped_answer_is_ended_for_repeating_itself(load, capsys):
    engine, looping = load(), {"logit_bias": {70: 99}}
    done = engine.generate([1], **looping)
    assert (len(done.ids), done.finish_reason) == (512, "length")
    assert "only repeated itself" in capsys.readouterr().err
    assert len(engine.generate([1], max_tokens=600, **looping).ids) == 600


def test_logprobs_are_the_log_softmax_of_the_logits(load):
    engine = load()
    done = engine.generate([1, 2, 3], max_tokens=5, logprobs=2, ignore_eos=True)
    rows = engine.logits([1, 2, 3, *done.ids])[2:-1].astype(np.float64)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    assert [each.id for each in done.logprobs] == done.ids
    assert [each.logprob for each in done.logprobs] == pytest.approx(rows.max(axis=1), abs=1e-5)
    assert [[other.id for other in each.top] for each in done.logprobs] == np.argsort(-rows)[:, :2].tolist()


def test_tasks_get_what_plain_calls_get(caller):
    async def pieces():
        return [piece async for piece in caller.astream(CHAT)]

    async def both():
        return await asyncio.gather(caller.agenerate(CHAT, tools=TOOLS), pieces())

    done, streamed = asyncio.run(both())
    assert done.tool_calls == [CALL]
    assert "".join(streamed) == caller.generate(CHAT).text


def test_a_cancelled_task_frees_its_place(load):
    engine = load(prefix_cache_mb=0)

    async def cancel_one():
        task = asyncio.create_task(engine.agenerate([1], ignore_eos=True, max_tokens=1000))
        while not engine.batcher.is_busy:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_one())
    assert not engine.batcher.is_busy
    assert engine.batcher.forward.pool.used == 0
