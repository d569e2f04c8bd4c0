"""Speculation saves passes and changes nothing else. Costs are scripted, so that no test depends on a clock."""

import json

import numpy as np
import pytest

from npu_forward import InputError
from npu_forward.runtime.batching.speculation.lookup import Lookup
from npu_forward.runtime.jobs import Job
from npu_forward.runtime.options import GenerationOptions
from tests.support import tiny

PROMPTS = [tiny.random_ids(9) * 3, tiny.random_ids(30, seed=1), [7]]
# A bias towards three tokens makes even sampled text repeat itself.
FEW_TOKENS = {"logit_bias": {70: 9, 71: 8, 72: 7}}
OPTIONS = [
    {},
    {"temperature": 0.8, "top_p": 0.9, "seed": 3, **FEW_TOKENS},
    {"repetition_penalty": 1.1, "frequency_penalty": 0.02, **FEW_TOKENS},
    {"temperature": 1, "seed": 4, "stop": ["hhgg"], **FEW_TOKENS},
]


class Spy:
    """Makes every pass look equally slow, so that guessing always pays, and counts the guesses."""

    def __init__(self, engine):
        self._speculator, engine.batcher.speculator = engine.batcher.speculator, self
        self.forget, self.close = self._speculator.forget, self._speculator.close
        self.guesses = self.passes = 0

    def propose(self, sequences):
        drafts = self._speculator.propose(sequences)
        self.guesses += sum(map(len, drafts))
        self.passes += 1
        return drafts

    def observe(self, rows, seconds):
        self._speculator.observe(rows, 1000.0)


def answers(engine, options):
    results = engine.generate_batch(PROMPTS, max_tokens=90, ignore_eos=True, **options)
    return [(done.ids, done.text, done.finish_reason) for done in results]


@pytest.mark.parametrize("draft", [None, "llama", "qwen2"])
@pytest.mark.parametrize("kv", ["16bit", "u8", "i8", "u4"])
def test_answers_equal_plain_decoding(load, checkpoint, draft, kv):
    plain = load(speculate="off", kv=kv)
    engine = load(draft=draft and checkpoint(draft), kv=kv, prefix_cache_mb=0)
    spy = Spy(engine)
    for options in OPTIONS:
        spy.guesses = 0
        assert answers(engine, options) == answers(plain, options)
        assert spy.guesses or not options
    assert engine.batcher.forward.pool.used == 0


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 5}])
def test_a_model_that_drafts_for_itself_needs_few_passes(load, checkpoint, options):
    engine = load(draft=checkpoint())
    spy = Spy(engine)
    engine.generate(PROMPTS[1], max_tokens=200, ignore_eos=True, **options)
    assert spy.passes < 70


def test_constraints_and_logprobs_see_only_real_tokens(load):
    class Cycle:
        def __init__(self):
            self.accepted = []

        def mask(self, logits):
            logits[np.arange(len(logits)) % 50 != len(self.accepted) % 5] = -np.inf

        def accept(self, token):
            self.accepted.append(token)
            return len(self.accepted) == 77

    def run(engine):
        constraint = Cycle()
        sequence = engine.batcher.add(Job(PROMPTS[0], GenerationOptions(), logprobs=2), constraint)
        while engine.batcher.is_busy:
            engine.batcher.step()
        assert constraint.accepted == sequence.tokens[len(PROMPTS[0]) :]
        return list(sequence.unread), sequence.finish_reason

    engine = load()
    spy = Spy(engine)
    assert run(engine) == run(load(speculate="off"))
    assert spy.passes < 70


def test_guesses_stop_at_the_end_of_the_context(load, checkpoint):
    engine = load(draft=checkpoint(), ctx_size=64)
    Spy(engine)
    done = engine.generate(PROMPTS[1], ignore_eos=True)
    assert (len(done.ids), done.finish_reason) == (34, "length")


def test_a_draft_reads_a_long_prompt_a_pass_at_a_time(load, checkpoint):
    engine = load(draft=checkpoint())
    draft, sequence = engine.batcher.speculator._draft, engine.batcher.add(Job(tiny.random_ids(600)))
    assert [draft.catch_up(sequence, 15) for _ in range(3)] == [False, False, True]


def test_a_draft_with_another_tokenizer_is_refused(load, tmp_path):
    path = tiny.write_checkpoint(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="tokenizer"):
        load(draft=tmp_path)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], ([], 0)),
        ([5], ([], 0)),
        ([1, 2, 3, 4, 9, 2, 8, 1, 2], ([3, 4, 9], 2)),
        ([1, 2, 1, 3, 1], ([3, 1, 3], 1)),
        ([0xD800, 262_143, 0xD800], ([262_143, 0xD800, 262_143], 1)),
    ],
)
def test_lookup_continues_the_longest_latest_match(tokens, expected):
    assert Lookup().continuation(tokens, 3) == expected
