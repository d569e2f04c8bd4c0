import argparse
import json
from pathlib import Path

import numpy as np
import pytest

from npu_forward.errors import InputError
from npu_forward.tools.command import LoadFlags
from npu_forward.tools.kit.evaluate import eval_
from tests.support import tiny
from tests.support.commands import run_tool

TEXT = "The quick brown fox jumps over the lazy dog. " * 14


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8-sig")
    return tmp_path / "text.txt"


def log_probabilities(engine, windows):
    logits = np.concatenate([engine.logits(ids)[:-1] for ids in windows]).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def test_figures_are_those_that_follow_from_the_logits(checkpoint, load, text):
    ids = load().encode(TEXT)
    windows = [ids[:400], ids[400:600]]
    ours, reference = (log_probabilities(load(weights=weights), windows) for weights in ("int4", "int8"))
    following = (np.arange(598), windows[0][1:] + windows[1][1:])
    divergences = (np.exp(reference) * (reference - ours)).sum(axis=1)
    options = ("--weights", "int4", "--against", checkpoint(), "--window", 400, "--tokens", 600, "--json")
    done = run_tool("kit", "eval", "-m", checkpoint(), "--text", text, *options)
    expected = {
        "tokens": 598,
        "perplexity": np.exp(-ours[following].mean()),
        "reference_perplexity": np.exp(-reference[following].mean()),
        "mean_kl": divergences.mean(),
        "p99_kl": np.quantile(divergences, 0.99),
        "same_top_token": np.mean(ours.argmax(axis=1) == reference.argmax(axis=1)),
    }
    assert json.loads(done.stdout) == pytest.approx(expected, rel=1e-3)


def test_a_cache_setting_is_compared_with_the_default_cache(checkpoint, text, capsys):
    eval_(model=str(checkpoint()), text=text)
    assert "KL" not in capsys.readouterr().out
    eval_(model=str(checkpoint()), text=text, as_json=True, loading=LoadFlags(kv="u4"))
    assert json.loads(capsys.readouterr().out)["mean_kl"] > 1e-5


def test_models_with_different_vocabularies_are_refused(checkpoint, text, tmp_path):
    with pytest.raises(InputError, match="different vocabularies"):
        eval_(
            model=str(checkpoint()), text=text, against=str(tiny.write_checkpoint(tmp_path / "other", vocab_size=300))
        )


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "too short"), (b"a", "too short"), (b"caf\xe9 noir", "not UTF-8")]
)
def test_a_text_that_cannot_be_used_is_refused(checkpoint, text, content, message):
    text.write_bytes(content)
    with pytest.raises(InputError, match=message):
        eval_(model=str(checkpoint()), text=text)


@pytest.mark.parametrize("setting", [{"kv_budget": 512}, {"sparse_prefill": 0.9}])
def test_a_setting_that_eval_would_not_exercise_is_refused(checkpoint, text, setting):
    with pytest.raises(InputError, match=f"cannot measure {next(iter(setting))}"):
        eval_(model=str(checkpoint()), text=text, loading=LoadFlags(**setting))


@pytest.mark.hub
def test_a_real_model_s_int4_pack_stays_close_to_its_int8_pack(capsys):
    model, text = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(argparse.__file__)
    eval_(model=model, text=text, against=model, tokens=1024, as_json=True, loading=LoadFlags(weights="int4"))
    assert json.loads(capsys.readouterr().out)["mean_kl"] < 0.11
