import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_forward.errors import ModelError
from npu_forward.runtime.importing.importer import import_model
from npu_forward.runtime.models.decoder.families import describe
from tests.support import tiny
from tests.support.packs import checksums, edit_json

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def maths(decoder):
    layers = range(decoder.num_hidden_layers)
    ropes = [(decoder.rope(layer).frequencies(1024).tolist(), decoder.rope(layer).magnitude) for layer in layers]
    spelling = {"rope_parameters", "sliding_rope_parameters", "layer_types", "sliding_window", "sliding_window_pattern"}
    return decoder.model_dump(exclude=spelling), decoder.windows, ropes


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_configs_of_transformers_4_and_5_describe_the_same_model(family):
    written_by_5 = json.loads((tiny.RECORDED / "configs.json").read_text())[family]
    assert "rope_theta" not in written_by_5
    assert maths(describe(written_by_5)) == maths(describe(tiny.CONFIGS[family]))


def test_a_key_that_the_family_does_not_have_changes_nothing():
    foreign = {"sliding_window": 4, "num_local_experts": 8, "residual_multiplier": 3, "sinks": True}
    assert describe(tiny.CONFIGS["llama"] | foreign) == describe(tiny.CONFIGS["llama"])


def test_sizes_written_with_a_point_mean_the_same():
    assert describe(tiny.CONFIGS["qwen2"] | {"hidden_size": 72.0}) == describe(tiny.CONFIGS["qwen2"])


def test_mistral_s_layer_types_say_which_layers_slide():
    assert describe(tiny.CONFIGS["mistral"] | {"layer_types": ["full_attention", "sliding_attention"]}).windows == [
        0,
        9,
    ]


def test_gpt_oss_has_its_published_yarn_by_default():
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "vocab_size": 201_088}
    decoder = describe({"model_type": "gpt_oss", "num_hidden_layers": 4} | sizes)
    ramp = np.clip((np.arange(32) - 8.0928) / (17.3980 - 8.0928), 0, 1)
    expected = 150_000 ** -(np.arange(32) / 32) * (1 - ramp + ramp / 32)
    assert decoder.rope(0).frequencies(1) == pytest.approx(expected, rel=1e-4)
    assert (decoder.rope(0).magnitude, decoder.windows) == (pytest.approx(1.346574), [128, 0, 128, 0])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "not 'dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "'linear' needs factor"),
        ("llama", {"rope_scaling": "yarn"}, "rope_parameters"),
        ("llama", {"hidden_act": "relu2"}, "not 'relu2'"),
        ("llama", {"num_key_value_heads": 4}, "must divide"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"partial_rotary_factor": 0.5}, "has no partial_rotary_factor"),
        ("llama", {"head_dim": 7}, "must be even"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "not 'chunked_attention'"),
        ("qwen2", {"layer_types": ["full_attention"]}, "an entry for each"),
        ("phi3", {"partial_rotary_factor": 1}, "must each have 6 entries"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("granitemoe", {"num_experts_per_tok": 6}, "more than the number of experts"),
    ],
)
def test_a_config_that_would_run_approximately_is_refused_by_name(family, changes, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        describe(tiny.CONFIGS[family] | changes)


def rewritten(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_with_a_vision_tower_imports_as_its_text_model(checkpoint, tmp_path, prefix):
    vision = {"vision_tower.vision_model.post_layernorm.weight": np.ones(4, np.float32)}
    folder = tiny.write_checkpoint(tmp_path, "gemma3_text")
    rewritten(folder, lambda tensors: {name.replace("model.", prefix): tensors[name] for name in tensors} | vision)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": tiny.CONFIGS["gemma3_text"]})
    )
    assert checksums(folder) == checksums(checkpoint("gemma3_text"))


def test_experts_stacked_as_transformers_5_holds_them_give_the_same_pack(checkpoint, tmp_path):
    def stack(tensors):
        for expert in range(5):
            tiny.fuse(
                tensors, [f"experts.{expert}.{part}_proj" for part in ("gate", "up")], f"experts.{expert}.gate_up_proj"
            )
        tiny.fuse(tensors, [f".experts.{expert}." for expert in range(5)], ".experts.", np.stack)
        return {name.removesuffix(".weight") if "experts" in name else name: tensors[name] for name in tensors}

    assert checksums(rewritten(tiny.write_checkpoint(tmp_path, "qwen3_moe"), stack)) == checksums(
        checkpoint("qwen3_moe")
    )


def gpt_oss_with_mxfp4(folder, packed, first_exponent=120):
    """Experts of every byte value, as blocks and scales or as the floats that those stand for."""

    def edit(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            random = np.random.RandomState(0)
            blocks = random.randint(0, 256, (experts, outputs, inputs // 32, 16)).astype(np.uint8)
            scales = random.randint(120, 124, blocks.shape[:-1]).astype(np.uint8)
            scales[0, 0, 0] = first_exponent
            assert len(np.unique(blocks)) == 256
            if packed:
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                continue
            codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
            values = np.where(codes & 8, -1, 1) * np.take(FP4, codes & 7) * 2.0 ** (scales[..., None] - 127.0)
            tensors[name] = np.ascontiguousarray(values.reshape(experts, outputs, inputs).swapaxes(1, 2), np.float32)

    tiny.write_checkpoint(folder, "gpt_oss", edit=edit, hidden_size=96, intermediate_size=64)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"} if packed else None)
    return folder


def test_mxfp4_gives_the_pack_of_the_floats_that_it_stands_for(tmp_path):
    assert checksums(gpt_oss_with_mxfp4(tmp_path / "packed", True)) == checksums(
        gpt_oss_with_mxfp4(tmp_path / "floats", False)
    )


def test_mxfp4_s_nan_exponent_is_refused(tmp_path):
    with pytest.raises(ModelError, match="_proj_blocks holds NaN"):
        import_model(gpt_oss_with_mxfp4(tmp_path, True, first_exponent=255))
