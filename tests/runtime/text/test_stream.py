import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from npu_forward.runtime.text.stream import Detokenizer, StopStrings
from tests.support.chat_models import tokenizer_for


def sentencepiece():
    """As Llama 2's: a space before the text, and a token for each byte of whatever has no other."""
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


TOKENIZERS = {"bytes": tokenizer_for(None), "sentencepiece": tokenizer_for(None, backend=sentencepiece())}
TEXT = st.text("a \nŵ🦭𐍈", min_size=1)
both = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)


@both
@settings(max_examples=100)
@given(prompt=TEXT, answer=TEXT)
def test_pieces_are_whole_characters_that_continue_the_prompt(tokenizer, prompt, answer):
    before, ids = tokenizer.encode(prompt + "\n"), tokenizer.encode(prompt + "\n" + answer)
    stream = Detokenizer(tokenizer, opens_text=False)
    assert "".join(map(stream.decode, ids[len(before) :])) == answer


@both
@settings(max_examples=100)
@given(noise=st.lists(st.integers(0, 300)))
def test_text_goes_on_after_any_tokens_at_all(tokenizer, noise):
    stream = Detokenizer(tokenizer)
    assert "".join(map(stream.decode, noise + tokenizer.encode("a a"))).endswith("a a")


@settings(max_examples=300)
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    text, watcher = "".join(pieces), StopStrings(stops)
    ends = (text[:end] for end in range(len(text) + 1))
    stopped_at = next((start for start in ends if start.endswith(tuple(stops))), None)
    expected = text if stopped_at is None else min((stopped_at.removesuffix(stop) for stop in stops), key=len)
    assert "".join(map(watcher.push, pieces)) + watcher.flush() == expected
    assert watcher.stopped == (stopped_at is not None)


def test_bytes_that_are_not_utf_8_come_out_at_once_and_do_not_pile_up():
    tokenizer = tokenizer_for(None)
    [continuation] = [token for token in range(256) if tokenizer.token_bytes(token) == b"\x80"]
    decode = Detokenizer(tokenizer).decode
    assert {decode(continuation) for _ in range(100_000)} == {"\ufffd"}


def test_only_what_could_begin_a_stop_is_held_back():
    watcher = StopStrings(["END"])
    assert [watcher.push(piece) for piece in ("an E", "N", "TRY")] == ["an ", "", "ENTRY"]
