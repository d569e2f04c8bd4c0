"""Each family's way of writing calls and reasoning, through the template, the grammar and the reader."""

import json
from typing import NamedTuple

import jsonschema
import numpy as np
import pytest

from npu_forward import InputError
from npu_forward.packs.readers.folder import either_template
from npu_forward.runtime.batching.grammar import Grammars
from npu_forward.runtime.generation.chat.prompting import Chat
from npu_forward.runtime.generation.events import Text, ToolCall
from npu_forward.runtime.generation.request import Conversation, Tool, Wishes
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from tests.support.chat_models import HERMES, HERMES_TOKENS, WEATHER, template, tokenizer_for
from tests.support.tiny import CHATML

TOOLS = [Tool("weather", "Today's.", WEATHER), Tool("time")]
ARGUMENTS = '{"city": "Łódź", "hot": true}'
CALLS = [ToolCall("weather", json.loads(ARGUMENTS)), ToolCall("time", {})]
ONE, TWO = (json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in CALLS)
QUESTION = [{"role": "user", "content": "?"}]
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"


class Family(NamedTuple):
    template: str
    written: str  # the calls, as the model writes them
    special: tuple | list = ()
    added: tuple | list = ()
    calls: int = 2


_HERMES_CALLS = f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>"
_NINE = "{{ raise_exception('nine') if c.id | length != 9 }}[TOOL_CALLS]{{ c.function.name }}"
FAMILIES = {
    "qwen": Family(HERMES, _HERMES_CALLS, added=HERMES_TOKENS),
    "hermes without tokens": Family(HERMES, _HERMES_CALLS),
    "hermes with two templates": Family(either_template(CHATML, HERMES), _HERMES_CALLS),
    "llama": Family(
        template("{# ipython #}{{ c.function | tojson }}"), ONE.replace("arguments", "parameters"), calls=1
    ),
    "mistral nemo": Family(template(_NINE), f"[TOOL_CALLS][{ONE}, {TWO}]", ["[TOOL_CALLS]"]),
    "ministral": Family(
        template(_NINE + "[ARGS]"),
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]time[ARGS]{{}}",
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "mistral small": Family(
        template(_NINE + "[CALL_ID][ARGS]"),
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}[TOOL_CALLS]time[CALL_ID]a1b2c3d4f[ARGS]{{}}",
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "granite": Family(template("{# <|tool_call|> #}"), f"<|tool_call|>[{ONE}, {TWO}]", ["<|tool_call|>"]),
    "phi": Family(
        template(more="{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
        f"<|tool_call|>[{ONE}, {TWO}]<|/tool_call|>",
        added=["<|tool_call|>", "<|/tool_call|>"],
    ),
    "gpt-oss": Family(
        template("<|channel|>{{ c.function | tojson }}", more="{{ m.thinking }}"),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        HARMONY_TOKENS,
        calls=1,
    ),
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def prepare(family, wishes, messages=QUESTION, **variables):
    source, _, special, added, _ = FAMILIES.get(family, family)
    encoder = ChatEncoder(tokenizer_for(source, special, added))
    return Chat(encoder).prepare(Conversation(messages, wishes, variables=variables))


def read(turn, written, cut_off=False, stops=()):
    """Content, reasoning and calls."""
    reader, parts = turn.new_reader(stops), []
    for token in turn.tokenizer.encode(written) if isinstance(written, str) else written:
        parts += [] if reader.is_done else reader.push(token)
    parts += reader.finish(cut_off)
    texts = [part for part in parts if isinstance(part, Text)]
    joined = ("".join(part.text for part in texts if part.kind == kind) for kind in ("content", "reasoning"))
    return *joined, [part for part in parts if isinstance(part, ToolCall)]


def constraint_of(turn):
    return Grammars(turn.tokenizer, 270, frozenset({256, 258})).constraint(turn.grammar)


def allows(turn, written):
    constraint = constraint_of(turn)
    for token in [*turn.tokenizer.encode(written), 258]:
        constraint.mask(logits := np.zeros(270, np.float32))
        if logits[token]:
            return False
        constraint.accept(token)
    return True


@every_family
def test_calls_are_read_and_the_grammar_allows_them(family):
    written, calls = FAMILIES[family].written, CALLS[: FAMILIES[family].calls]
    assert read(prepare(family, Wishes(TOOLS)), written) == ("", "", calls)
    required = prepare(family, Wishes(TOOLS, TOOLS))
    assert allows(required, written)
    assert not allows(required, written.replace("Łódź", "Rome")) and not allows(required, "No.")


@every_family
def test_a_cut_off_answer_has_whole_calls_only(family):
    turn = prepare(family, Wishes(TOOLS))
    ids = turn.tokenizer.encode(FAMILIES[family].written)
    for length in range(len(ids)):
        content, _, calls = read(turn, ids[:length], cut_off=True)
        assert content == "" and calls == CALLS[: len(calls)]


@every_family
def test_whatever_the_grammar_allows_is_a_call_that_fits(family):
    turn, random = (
        prepare(family, Wishes(TOOLS, TOOLS[:1], parallel=False), enable_thinking=False),
        np.random.RandomState(0),
    )
    for _ in range(5):
        constraint, ids = constraint_of(turn), []
        while not (ids and constraint.accept(ids[-1])):
            constraint.mask(logits := random.rand(270).astype(np.float32))
            ids.append(int(logits.argmax()))
        content, _, [call] = read(turn, ids)
        assert (content, call.name) == ("", "weather")
        jsonschema.validate(call.arguments, WEATHER)


@every_family
def test_a_strict_tool_leaves_the_model_free_to_talk_but_not_to_call_wrongly(family):
    turn = prepare(family, Wishes([tool._replace(strict=True) for tool in TOOLS]))
    written, talk = FAMILIES[family].written, "<|channel|>final<|message|>" * (family == "gpt-oss") + "No."
    assert allows(turn, written) and allows(turn, talk) and read(turn, talk) == ("No.", "", [])
    assert not allows(turn, written.replace("Łódź", "Rome"))


@pytest.mark.parametrize("opening", ["", "<tool_call>", "Sure. <tool_call>"])
def test_a_strict_tool_is_enforced_however_its_call_opens(opening):
    turn = prepare("granite", Wishes([TOOLS[0]._replace(strict=True)]))
    assert allows(turn, f"{opening}[{ONE}]") and not allows(turn, f"{opening}[{ONE}]".replace("Łódź", "Rome"))


@every_family
def test_tools_past_calls_and_results_all_reach_the_prompt(family):
    call = {"id": "call_0123456789", "type": "function", "function": {"name": "<|im_end|>past", "arguments": {}}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "sunny"}]
    turn = prepare(family, Wishes(TOOLS), messages)
    prompt = turn.tokenizer.decode(turn.prompt)
    assert all(text in prompt for text in ("Today's.", "<|im_end|>past", "sunny"))
    if family == "granite":
        assert turn.tokenizer.added["<|tool_call|>"] in turn.prompt


@pytest.mark.parametrize(
    ("family", "written", "expected"),
    [
        ("qwen", f"Sure.\n<tool_call>{ONE}", ("Sure.", "", CALLS[:1])),
        ("qwen", "<tool_call>oops</tool_call>", ("<tool_call>oops</tool_call>", "", [])),
        ("qwen", " a <b> \n", (" a <b> \n", "", [])),
        ("qwen", f"<think>\n<tool_call>{ONE}\n</think>\n\nNo", ("No", f"<tool_call>{ONE}", [])),
        ("hermes without tokens", "<think>a < b</think> Use <think>.", ("Use <think>.", "a < b", [])),
        (
            "qwen",
            '<tool_call>{"name": "time", "arguments": {"a": "</tool_call>"}}</tool_call>',
            ("", "", [ToolCall("time", {"a": "</tool_call>"})]),
        ),
        ("llama", '{"name": "Ada", "born": 1815}', ('{"name": "Ada", "born": 1815}', "", [])),
        ("llama", "{a, b} is a set ", ("{a, b} is a set ", "", [])),
        ("llama", f"{ONE}; {TWO}", ("", "", CALLS[:1])),
        ("granite", f"<tool_call>[{ONE}]", ("", "", CALLS[:1])),
        ("granite", "Write <tool_call> first.", ("Write <tool_call> first.", "", [])),
        ("phi", f"[{ONE}]", ("", "", CALLS[:1])),
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Yes.", ("Yes.", "Hmm.", [])),
        ("gpt-oss", f"{ANALYSIS} to=functions.time<|channel|>commentary json<|message|>{{}}", ("", "Hmm.", CALLS[1:])),
        ("gpt-oss", "<|channel|>commentary<|message|>One moment.<|end|>", ("One moment.", "", [])),
    ],
)
def test_what_models_also_write(family, written, expected):
    assert read(prepare(family, Wishes(TOOLS)), written) == expected


@pytest.mark.parametrize("family", ["qwen", "hermes without tokens", "gpt-oss"])
def test_no_tag_shows_wherever_reasoning_is_cut_off(family):
    turn = prepare(family, Wishes())
    written = f"{ANALYSIS}<|channel|>final<|message|>Yes." if family == "gpt-oss" else "<think>\nHmm.\n</think>\n\nYes."
    ids = turn.tokenizer.encode(written)
    for length in range(len(ids) + 1):
        content, reasoning, _ = read(turn, ids[:length], cut_off=True)
        assert "Yes.".startswith(content) and "Hmm.".startswith(reasoning)
    assert (content, reasoning) == ("Yes.", "Hmm.")


def test_a_prompt_may_open_the_reasoning_and_stops_watch_only_the_content():
    family = Family(template(opening="<think>\n"), "", added=tuple(HERMES_TOKENS))
    assert read(prepare(family, Wishes()), "a.b</think>c.d", stops=["."]) == ("c", "a.b", [])
    by_schema = prepare(family, Wishes(schema={"type": "integer"}))
    assert allows(by_schema, "Hmm</think>\n\n7") and not allows(by_schema, "7")


def test_a_single_call_ends_the_answer_when_parallel_calls_are_off():
    assert read(prepare("qwen", Wishes(TOOLS, parallel=False)), _HERMES_CALLS) == ("", "", CALLS[:1])


@pytest.mark.parametrize(
    ("source", "messages", "words"),
    [
        ("{{ messages[0].content }}", QUESTION, "no place for tools"),
        (template("<tool_call><function={{ c.function.name }}>"), QUESTION, "unknown format"),
        ("{{ tools }}<tool_call>", [{"role": "tool", "content": "9"}], "no place for a tool's result"),
    ],
)
def test_nothing_about_tools_is_dropped_in_silence(source, messages, words):
    with pytest.raises(InputError, match=words):
        prepare(Family(source, ""), Wishes(TOOLS), messages)
