import pytest

from npu_forward.runtime.models.whisper.aligner import Alignment
from npu_forward.runtime.models.whisper.words import add_words, split_words
from npu_forward.runtime.speech.transcript import Segment


@pytest.mark.parametrize(
    ("text", "spaced", "words"),
    [
        ("so été, ok", True, [("so", 2), (" été", 6), (",", 1), (" ok", 2)]),
        ("你好a", False, [("你", 3), ("好", 3), ("a", 1)]),
        ("", True, []),
    ],
)
def test_words_hold_whole_characters(vocabulary, text, spaced, words):
    assert split_words(vocabulary.encode(text), vocabulary.decode, spaced) == words


def test_a_broken_character_does_not_swallow_the_following_words(vocabulary):
    tokens = [*vocabulary.encode("你")[:2], *vocabulary.encode(" a b")]
    assert split_words(tokens, vocabulary.decode, True) == [("\ufffd", 2), (" a", 1), (" b", 1)]


class Spelled:
    """A vocabulary whose tokens are their own text."""

    decode = "".join
    text_tokens = list


def timed(pieces, times, *, offset=0, last_speech=0):
    """`pieces` are the (start, end, tokens) of segments."""
    segments = [Segment(0, start, end, "", tokens, 0, 0, 1, 0) for start, end, tokens in pieces]
    tokens = [token for segment in segments for token in segment.tokens]
    alignment = Alignment(tokens, times, [1 / (index + 1) for index in range(len(tokens))])
    add_words(segments, alignment, Spelled, spaced=True, offset=offset, last_speech=last_speech)
    return segments


def spans(segment):
    return [(word.word, round(word.start, 2), round(word.end, 2)) for word in segment.words]


def test_words_are_dealt_to_segments_which_take_their_edges():
    one, two = timed([(9, 11, [" a", "b"]), (11, 13, [" c"])], [0, 0.2, 0.6, 1.2], offset=10, last_speech=10)
    assert (spans(one), one.start, one.end) == ([(" ab", 10, 10.6)], 10, 10.6)
    assert (spans(two), two.start, two.end) == ([(" c", 10.6, 11.2)], 10.6, 11.2)
    assert one.words[0].probability == 0.75


def test_quotes_and_brackets_join_a_word_that_keeps_its_times():
    [segment] = timed([(0, 1, [" a", ' "', " (", " b", ")", '"', ".", " c"])], [step / 10 for step in range(9)])
    assert spans(segment) == [(" a", 0, 0.1), (' " ( b)".', 0.3, 0.4), (" c", 0.7, 0.8)]


def test_a_pause_after_a_sentence_belongs_to_no_word():
    [segment] = timed([(0, 6, [" a", " b", ".", " c", " d"])], [0, 0.2, 0.4, 0.6, 5, 5.2])
    assert spans(segment) == [(" a", 0, 0.2), (" b.", 0.2, 0.4), (" c", 4.6, 5), (" d", 5, 5.2)]


@pytest.mark.parametrize(
    ("times", "expected"),
    [([0, 4, 4.2, 4.4, 4.6, 4.8], [3.6, 4, 4, 4.2]), ([0, 2, 4.2, 4.4, 4.6, 4.8], [3.4, 3.8, 3.8, 4.2])],
)
def test_the_first_words_after_a_pause_are_not_stretched_over_it(times, expected):
    [segment] = timed([(0, 5, [" a", " b", " c", " d", " e"])], times)
    assert [edge for _, *edges in spans(segment)[:2] for edge in edges] == expected


def test_an_edge_word_that_sticks_far_out_yields_to_its_segment():
    [segment] = timed([(1, 2.4, [" a", " b", " c", " d", " e"])], [0, 1.5, 1.7, 1.9, 2.1, 4], last_speech=1)
    assert (segment.start, segment.end) == (segment.words[0].start, segment.words[-1].end) == (1, 2.4)


def test_a_window_without_text_has_no_words():
    [segment] = timed([(1, 2, [])], [])
    assert (segment.words, segment.start, segment.end) == ([], 1, 2)
