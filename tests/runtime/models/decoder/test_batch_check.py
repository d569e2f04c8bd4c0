import re

import pytest

from npu_forward import BatchCheckError
from npu_forward.kernels.backends.cpu import EmulateBackend
from npu_forward.runtime.models.decoder.batch_check import check_batch
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.tools import run
from tests.support import tiny


@pytest.fixture
def stride_bug(monkeypatch):
    """A chunk's later blocks read the first block's rows."""
    start = EmulateBackend.start
    first_blocks = {}

    def start_with_bug(backend, family, weights, activations, sums):
        first = first_blocks.setdefault(weights, activations)
        return start(backend, family, weights, first[: len(activations)], sums)

    monkeypatch.setattr(EmulateBackend, "start", start_with_bug)


def test_a_sound_backend_passes_and_gives_the_same_answer(load, capsys):
    options = {"backend": "emulate", "split": "1", "speculate": "off"}
    plain, checked = load(**options), load(**options, check=True)
    prompt = tiny.random_ids(17)
    ids, counts = checked.generate(prompt, max_tokens=5).ids, plain.runner.lease.launcher.counts  # which the two share
    when_checked = counts.copy()
    assert ids == plain.generate(prompt, max_tokens=5).ids
    assert "[batchcheck] rows M=17 identical=17 differing=0" in capsys.readouterr().err.splitlines()
    assert counts - when_checked == when_checked != {}


def test_the_check_leaves_cache_costs_and_counts_alone(load):
    engine = load(backend="emulate")
    forward, ids = engine.batcher.forward, tiny.random_ids(90)
    cache = forward.new_cache()
    forward.run([Chunk(ids[:40], cache)])
    before = forward.lease.describe(), forward.pool.free, cache.position
    assert check_batch(forward, [Chunk(ids[40:], cache)]) == [None]
    assert (forward.lease.describe(), forward.pool.free, cache.position) == before
    assert forward.run([Chunk(ids[40:], cache)]).tobytes() == engine.logits(ids)[-1].tobytes()


def test_a_stride_bug_is_caught(load, stride_bug, capsys):
    with pytest.raises(BatchCheckError):
        load(backend="emulate", split="1", check=True).generate(tiny.random_ids(32), max_tokens=1)
    line = r"\[batchcheck\] rows M=32 identical=16 differing=16 first row=16 index=0 seq=0x\w{8} bat=0x\w{8}"
    assert re.search(f"^{line}$", capsys.readouterr().err, re.MULTILINE)


@pytest.mark.parametrize("mode", [["-n", "1"], ["--per-row"]])
def test_a_mismatch_fails_npu_run(checkpoint, stride_bug, monkeypatch, capsys, mode):
    ids = " ".join(map(str, tiny.random_ids(32)))
    monkeypatch.setenv("NPU_BATCH_CHECK", "1")
    monkeypatch.setenv("NPU_PREFILL_SPLIT", "1")
    monkeypatch.setattr("sys.argv", ["npu-run", "-m", str(checkpoint()), "--backend", "emulate", "--ids", ids, *mode])
    with pytest.raises(SystemExit, match="1"):
        run.main()
    output = capsys.readouterr()
    assert output.out == ""
    assert "error: NPU_BATCH_CHECK" in output.err
