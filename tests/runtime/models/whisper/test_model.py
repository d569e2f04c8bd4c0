import numpy as np
import pytest

from npu_forward import Engine, ModelError, Transcriber
from npu_forward.runtime.models.whisper.aligner import align
from npu_forward.runtime.models.whisper.features import Spectrogram
from tests.support.recording.inputs import RECORDED_SPEECH, ROWS, TOKENS, recording
from tests.support.tiny_speech import write_speech_checkpoint


@pytest.fixture
def decoder(transcriber):
    with Spectrogram(80) as spectrogram:
        spectrogram.fill(map(np.atleast_2d, [recording()]))
        transcriber.model.encoder.encode(spectrogram.window(0, then_silence=True))
    return transcriber.model.decoder


def relative_errors(found, expected):
    """Of each row. Softmax ignores a row's mean, and so does this."""
    found, expected = (rows - rows.mean(-1, np.float64, keepdims=True) for rows in (found, expected))
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def test_a_447_token_pass_gives_the_logits_and_attention_of_transformers(decoder):
    logits = decoder.run(TOKENS, 0, wanted=447, tapped=True)
    recorded = np.load(RECORDED_SPEECH)
    assert relative_errors(logits[ROWS], recorded["logits"]).max() < 0.05
    assert relative_errors(decoder.alignment_logits[ROWS, :, :1500] * np.log(2), recorded["log_attention"]).max() < 0.08


def test_neither_chunks_nor_the_tap_change_a_bit(decoder):
    whole = decoder.run(TOKENS, 0, wanted=447, tapped=True).copy()
    for first, end in [(0, 3), (3, 4), (4, 260), (260, 261), (261, 446), (446, 447)]:
        assert np.array_equal(decoder.run(TOKENS[first:end], first)[0], whole[end - 1])


def test_alignment_fills_the_decoder_and_leaves_no_trace(transcriber, decoder, vocabulary):
    def aligned(length, frames=3000):
        text = [token % vocabulary.end for token in TOKENS[:length]]
        return align(transcriber.lease, decoder, vocabulary, vocabulary.opening("en", "transcribe"), text, frames)

    short = aligned(5, 101)
    for length, frames in [(442, 3000), (443, 3000), (442, 20), (1, 3000), (3, 2)]:
        tokens, times, probabilities = aligned(length, frames)
        assert (len(tokens), len(times), len(probabilities)) == (length, length + 1, length)
        assert times == sorted(times)
        assert times[0] == 0 <= times[-1] < frames / 100
    assert aligned(5, 101) == short
    assert aligned(0) == aligned(5, 1) == ([], [], [])
    with pytest.raises(ValueError, match="449 tokens do not fit"):
        aligned(444)


def test_without_alignment_heads_the_upper_layers_align(tmp_path):
    with Transcriber.load(write_speech_checkpoint(tmp_path, {"alignment_heads": None})) as transcriber:
        assert transcriber.model.decoder.alignment_heads == [(1, 0), (1, 1)]


def test_a_wrong_alignment_head_stops_word_times_only(tmp_path):
    with Transcriber.load(write_speech_checkpoint(tmp_path, {"alignment_heads": [[2, 0]]})) as transcriber:
        assert transcriber.transcribe(recording()).text
        with pytest.raises(ModelError, match="alignment_heads"):
            transcriber.transcribe(recording(), words=True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"activation_function": "relu"}, "activation_function"),
        ({"scale_embedding": True}, "scale_embedding"),
        ({"max_source_positions": 750}, "max_source_positions"),
        ({"encoder_attention_heads": 4}, "encoder_attention_heads"),
        ({"decoder_layers": 1}, "decoder.layers.1"),
        ({"num_mel_bins": 128}, "conv1.weight"),
    ],
)
def test_other_maths_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(ModelError, match=named):
        Transcriber.load(write_speech_checkpoint(tmp_path, **change))


def test_text_and_speech_models_are_not_mistaken_for_each_other(checkpoint, speech_checkpoint):
    with pytest.raises(ModelError, match="language model"):
        Transcriber.load(checkpoint())
    with pytest.raises(ModelError, match="speech model"):
        Engine.load(speech_checkpoint)
