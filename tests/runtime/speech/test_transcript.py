import itertools
import json

import pytest
from openai.types.audio import TranscriptionVerbose

from npu_forward import InputError
from npu_forward.runtime.speech.transcript import Segment, Transcript, Word


def transcript(text=" a b", words=()):
    segments = [Segment(0, 0.5, 59.9996, text, [1], 0, -0.1, 1, 0, list(words))]
    segments.append(Segment(6000, 3661.25, 3662, " é", [2], 0, -0.1, 1, 0))
    return Transcript("a b é", "de", 3700, segments, has_words=bool(words))


def test_subtitles_have_their_formats_clocks():
    assert transcript().formatted("srt") == (
        "1\n00:00:00,500 --> 00:01:00,000\na b\n\n2\n01:01:01,250 --> 01:01:02,000\né\n\n"
    )
    assert transcript().formatted("vtt") == (
        "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\na b\n\n01:01:01.250 --> 01:01:02.000\né\n\n"
    )


def test_spoken_text_cannot_become_markup_or_another_cue():
    odd = transcript(" <b>&\n\n0 --> 1")
    assert odd.formatted("vtt").splitlines()[3] == "&lt;b&gt;&amp; 0 --&gt; 1"
    assert odd.formatted("srt").count("-->") == odd.formatted("srt").count("\n\n") == 2


def test_word_times_in_vtt_rise_strictly():
    words = [Word(" a", 0.5, 1, 1), Word(" <", 1, 1, 1), Word(" c", 1, 2, 1), Word("d", 2, 3, 1)]
    assert transcript(words=words).formatted("vtt").splitlines()[3] == "a <00:00:01.000>&lt; c<00:00:02.000>d"


@pytest.mark.parametrize(
    ("max_chars", "cues"), [(1, ["aa", "bb", "cc dd", "ee ff"]), (14, ["aa bb cc dd", "ee ff"]), (17, ["whole"])]
)
def test_long_cues_are_cut_evenly_between_words_and_none_lasts_no_time(max_chars, cues):
    edges = itertools.pairwise([1, 2, 3, 3, 4, 5, 5])
    words = [Word(f" {letter * 2}", *span, 1) for letter, span in zip("abcdef", edges, strict=True)]
    lines = transcript("whole", words).formatted("srt", max_chars).splitlines()
    assert lines[2::4] == [*cues, "é"]
    if max_chars == 14:
        assert lines[1:6:4] == ["00:00:01,000 --> 00:00:04,000", "00:00:04,000 --> 00:00:05,000"]


def test_cutting_cues_needs_word_times():
    with pytest.raises(InputError, match="words=True"):
        transcript().formatted("srt", 40)


def test_json_is_what_the_official_client_expects():
    parsed = TranscriptionVerbose.model_validate_json(transcript(words=[Word(" a", 0.5, 1, 1)]).formatted("json"))
    assert (parsed.language, parsed.words[0].word, parsed.segments[1].id) == ("german", "a", 1)
    assert "words" not in json.loads(transcript().formatted("json"))


def test_an_unknown_format_is_named():
    with pytest.raises(InputError, match="'doc' is not one of text, json, srt, vtt"):
        transcript().formatted("doc")
