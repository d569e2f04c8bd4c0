import hashlib
import shutil

import numpy as np
import pytest

from npu_forward import Engine
from npu_forward.errors import InputError
from npu_forward.packs.quantising import matrices
from npu_forward.packs.readers.folder import read_folder
from npu_forward.runtime.importing import conversion
from npu_forward.runtime.importing.importer import import_model, open_pack
from npu_forward.runtime.models.decoder.calibration.passages import PASSAGE, CalibrationText, passages_of
from npu_forward.runtime.models.decoder.families import describe
from tests.support import tiny
from tests.support.packs import checksums, edit_json, error_from_recording, logits_of

DECODER = describe(tiny.CONFIGS["llama"])
TEXT = "Calibration reads this sentence,\nand then reads it again. " * 10


def with_outlier_channels(tensors):
    """The same model, in which two channels of every norm are a hundred times larger."""
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[:2] *= 100
        elif name.endswith(tuple(f"{part}_proj.weight" for part in ("q", "k", "v", "gate", "up"))):
            tensor[:, :2] /= 100


def test_calibration_takes_the_harm_out_of_outlier_channels(tmp_path):
    calibrated = tiny.write_checkpoint(tmp_path / "calibrated", edit=with_outlier_channels)
    uncalibrated = shutil.copytree(
        calibrated, tmp_path / "uncalibrated", ignore=shutil.ignore_patterns("tokenizer.json")
    )
    assert error_from_recording(logits_of(calibrated), "llama") < tiny.TOLERANCE
    assert error_from_recording(logits_of(uncalibrated), "llama") > 2 * tiny.TOLERANCE


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_import_gives_the_same_bytes_on_any_number_of_cores(tmp_path, monkeypatch, weights):
    model, found = tiny.write_checkpoint(tmp_path, "qwen3_moe", intermediate_size=1400), []
    (tmp_path / "text").write_text(TEXT)
    for cores in (1, 3):
        for module in (conversion, matrices):
            monkeypatch.setattr(module, "usable_cores", lambda cores=cores: cores)
        found.append(checksums(model, weights=weights, calibration=tmp_path / "text"))
    assert found[0] == found[1]


def test_a_user_s_text_replaces_the_built_in_one_until_the_next_import(tmp_path):
    model = tiny.write_checkpoint(tmp_path / "model")
    built_in = open_pack(model).manifest
    (tmp_path / "text").write_text(TEXT, "utf-8-sig", newline="\r\n")
    import_model(model, calibration=tmp_path / "text")
    own = open_pack(model).manifest
    assert (own.calibration.text, own.calibration.tokens) == (hashlib.sha256(TEXT.encode()).hexdigest(), len(TEXT))
    assert own.files != built_in.files
    import_model(model)
    assert open_pack(model).manifest == built_in


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "has 0 tokens"), (b"too short", "has 9 tokens"), (TEXT.encode("utf-16"), "UTF-8")],
)
def test_a_text_that_cannot_be_used_is_refused(checkpoint, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(InputError, match=message):
        import_model(checkpoint(), calibration=tmp_path / "text")


def test_a_long_text_is_sampled_from_end_to_end(checkpoint):
    text = CalibrationText("long", "".join(letter * 200_000 for letter in "abcd"), [])
    passages = passages_of(text, read_folder(checkpoint()), DECODER, 24)
    assert len(passages) <= 24 and {len(passage) for passage in passages} == {PASSAGE}
    assert len({token for passage in passages for token in passage}) == 4


def test_a_template_s_date_or_its_faults_do_not_reach_the_pack(checkpoint, tmp_path):
    dated = read_folder(tiny.write_checkpoint(tmp_path, template="{{ strftime_now('%f') }}"))
    text = CalibrationText("chats", "text " * 50, [[{"role": "user", "content": "?"}]])
    assert passages_of(text, dated, DECODER, 24) == passages_of(text, dated, DECODER, 24)
    edit_json(tmp_path / "tokenizer_config.json", chat_template="{% broken")
    assert error_from_recording(logits_of(tmp_path), "llama") < tiny.TOLERANCE


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_an_expert_that_is_never_chosen_gets_neutral_statistics(tmp_path, weights):
    def shun_expert_3(tensors):
        tensors["model.layers.0.mlp.router.bias"][3] = -1e3

    tensors = open_pack(tiny.write_checkpoint(tmp_path, "gpt_oss", edit=shun_expert_3), weights).tensors
    smoothing, centre, scales = (tensors[f"layers.0.experts_down.{part}"] for part in ("smoothing", "centre", "scales"))
    assert (
        (smoothing == 1).all(axis=1).tolist()
        == (centre == 0).all(axis=1).tolist()
        == [False, False, False, True, False]
    )
    assert scales[3, :72] == pytest.approx(scales[2, :72].mean(), rel=1)
    assert tensors["layers.0.experts_gate_up.smoothing"].ndim == 1


def test_tied_experts_go_to_the_lower_indices(tmp_path):
    def logits_without(expert):
        def edit(tensors):
            for layer in (f"model.layers.{index}.block_sparse_moe" for index in range(2)):
                tensors[f"{layer}.router.layer.weight"][:] = 0
                tensors[f"{layer}.output_linear.weight"][expert] = 0

        with Engine.load(tiny.write_checkpoint(tmp_path / str(expert), "granitemoe", edit=edit)) as engine:
            return engine.logits(tiny.PROMPT)

    assert np.array_equal(logits_without(3), logits_without(4))
    assert not np.array_equal(logits_without(2), logits_without(4))
