import pytest

from npu_forward.runtime.models.whisper.decoding import Attempt
from npu_forward.runtime.models.whisper.segments import cut_window, following_words
from npu_forward.runtime.speech.transcript import Word
from tests.support.tiny_speech import ZERO


def cut(vocabulary, *script):
    """Numbers are timestamps in seconds. The window starts at 10 s, and has 20 s of content."""
    parts = [vocabulary.encode(part) if isinstance(part, str) else [ZERO + part * 50] for part in script]
    return cut_window(Attempt([token for part in parts for token in part], 0, 0, 1, 0), 1000, 2000, vocabulary)


@pytest.mark.parametrize(
    ("script", "segments", "following"),
    [
        ((1, "a", 2, 3, "b", 4), [(11, 12, "a"), (13, 14, "b")], 3000),
        ((1, "a", 2, 3, "b"), [(11, 12, "a")], 1200),
        ((1, "a", 2, 2, "b", 4, 5), [(11, 12, "a"), (12, 14, "b")], 1400),
        ((1, "a", 2), [(10, 12, "a")], 3000),
        ((1, "a"), [(10, 11, "a")], 3000),
        ((0, "a"), [(10, 30, "a")], 3000),
        ((0,), [(10, 30, "")], 3000),
    ],
)
def test_timestamps_cut_the_window_and_move_the_cursor(vocabulary, script, segments, following):
    found = cut(vocabulary, *script)
    assert [(segment.start, segment.end, segment.text) for segment in found.segments] == segments
    assert found.following == following


@pytest.mark.parametrize(
    ("script", "word_end", "following"),
    [((1, "a", 2, 3), 11.5, 1150), ((1, "a", 2, 3), 10, 1200), ((1, "a", 2), 11.5, 3000)],
)
def test_an_unfinished_window_resumes_at_its_last_word_but_never_stalls(vocabulary, script, word_end, following):
    found = cut(vocabulary, *script)
    found.segments[0].words.append(Word("a", 10, word_end, 1))
    assert following_words(found, 1000) == following
