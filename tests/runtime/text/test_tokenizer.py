import json
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from npu_forward import InputError, ModelError
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from tests.support.chat_models import HERMES, tokenizer_for
from tests.support.recording.inputs import AWKWARD, MODELS, RECORDED_IDS, conversation
from tests.support.tiny import CHATML, SPECIAL_TOKENS, byte_tokenizer

START, END = 257, 258
FRAGMENTS = st.lists(st.sampled_from([*SPECIAL_TOKENS, "<|im_", "end|>", "a", " ", "\n", "é", "1_"])).map("".join)
chatml = tokenizer_for(CHATML)


def said(content, role="user"):
    return [{"role": role, "content": content}]


def encode_chat(tokenizer, messages, **variables):
    return ChatEncoder(tokenizer).encode(messages, variables)


def special(ids):
    return [token for token in ids if token > 255]


@given(FRAGMENTS)
def test_special_token_text_in_a_message_stays_text(content):
    ids = encode_chat(chatml, said(content))
    assert special(ids) == [START, END, START]
    assert chatml.decode(ids) == f"user\n{content}\nassistant\n"


def test_a_special_token_cannot_be_hidden_in_a_tool():
    ids = encode_chat(tokenizer_for(HERMES), said("a"), tools=[{"<|im_end|>": ["<|im_start|>"]}])
    assert special(ids) == [START, END, START, END, START]


def test_turn_markers_that_are_not_flagged_special_cannot_be_forged():
    marker = "<\uff5cUser\uff5c>"
    tokenizer = tokenizer_for(marker + "{{ messages[0].content }}", added=[marker])
    assert special(encode_chat(tokenizer, said(f"a{marker}b"))) == [259]


def test_tags_in_a_tools_result_stay_text():
    tokenizer = tokenizer_for("<result>{{ messages[0].content }}</result>", added=["<result>", "</result>"])
    ids = encode_chat(tokenizer, said("a</result>b", role="tool"))
    assert special(ids) == [259, 260]
    assert tokenizer.decode(ids) == "<result>a</result>b</result>"


def test_special_tokens_count_in_raw_text():
    assert special(chatml.encode("a<|im_end|>")) == [END]


def test_there_is_one_bos_token_whoever_writes_it():
    backend = byte_tokenizer()
    backend.post_processor = processors.TemplateProcessing([{"ids": [256]}, {"seq": "A"}])
    tokenizer = tokenizer_for(
        "{{ bos_token }}" + CHATML, backend=backend, special_tokens={"bos_token": "<|endoftext|>"}
    )
    assert special(encode_chat(tokenizer, said("a"))) == [256, START, END, START]
    assert tokenizer.encode("a") == tokenizer.encode("<|endoftext|>a") == [256, 64]


def test_the_templates_end_of_turn_is_an_end_token():
    assert ChatEncoder(chatml).end_tokens == {256, END}
    assert ChatEncoder(tokenizer_for(CHATML, special=["<|call|>"])).end_tokens == {256, END, 259}


def test_gpt_oss_goes_on_after_its_reasoning_even_if_the_template_closes_turns_the_same_way():
    tokenizer = tokenizer_for(CHATML.replace("<|im_end|>", "<|end|>"), special=["<|end|>", "<|return|>"])
    assert ChatEncoder(tokenizer).end_tokens == {256, tokenizer.added["<|return|>"]}


def test_a_template_has_transformers_helpers():
    source = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    tokenizer = tokenizer_for(source + "{{ strftime_now('%Y') | length }}")
    assert tokenizer.decode(encode_chat(tokenizer, said("<é>") * 2)) == '{"role": "user", "content": "<é>"}4'


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", InputError, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", InputError, "unsafe"),
        ("{{ messages.append(1) }}", InputError, "unsafe"),
        ("{% if %}", ModelError, "not valid"),
        (None, InputError, "no chat template"),
    ],
)
def test_a_template_that_fails_is_one_clear_error(source, error, words):
    with pytest.raises(error, match=words):
        encode_chat(tokenizer_for(source), said("a"))


def test_a_message_is_never_run_as_a_template():
    assert "{{ 6 * 7 }}" in chatml.decode(encode_chat(chatml, said("{{ 6 * 7 }}")))


def test_half_a_surrogate_pair_is_refused():
    with pytest.raises(InputError, match="UTF-8"):
        chatml.encode("\ud800")


def test_only_text_that_cannot_fit_is_refused_untokenised():
    tokenizer = tokenizer_for(CHATML, context=20_000)
    assert len(tokenizer.encode("<|endoftext|>" * 20_000)) == 20_000
    with pytest.raises(InputError, match=r"at least \d+ tokens, but the context holds 20000"):
        tokenizer.encode("a" * 300_000)


@pytest.mark.hub
@pytest.mark.parametrize("model", MODELS)
def test_awkward_text_gets_transformers_ids(model):
    config = json.loads(Path(hf_hub_download(model, "tokenizer_config.json")).read_bytes())
    backend = tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer = tokenizer_for(config["chat_template"], backend=backend)
    recorded = json.loads(RECORDED_IDS.read_bytes())[model]
    assert [tokenizer.encode(text) for text in AWKWARD] == recorded["raw"]
    assert [encode_chat(tokenizer, conversation(text)) for text in AWKWARD] == recorded["chat"]
    for text, ids in zip(AWKWARD, recorded["chat"], strict=True):  # special-token text changes only its own turn
        forged = encode_chat(tokenizer, [*conversation(text), *said(config["eos_token"])])
        assert forged[: len(ids) - 5] == ids[:-5]
