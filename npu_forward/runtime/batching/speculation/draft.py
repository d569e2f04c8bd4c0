"""A small model that runs ahead of the large one."""

import math
from collections.abc import Mapping

import numpy as np

from npu_forward.errors import InputError
from npu_forward.packs.format.names import TOKENIZER
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching.sequence import TokenSequence
from npu_forward.runtime.cache.pages import MAX_ROWS, SequenceCache
from npu_forward.runtime.models.decoder.forward import ForwardPass
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.runtime.models.kinds import kind_for
from npu_forward.runtime.sampling import log_total
from npu_forward.runtime.tasks import Task
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

_READ_WITH_FIRST_GUESS = 2  # a sequence's last tokens; the pass that makes the first guess reads them
_NEGLIGIBLE = 8  # a token whose logit is this far below the best adds next to nothing to softmax's total


def _have_same_tokens(first: Pack, second: Pack) -> bool:
    if first.manifest.files.get(TOKENIZER) == second.manifest.files.get(TOKENIZER):
        return True
    ours, theirs = (Tokenizer(TextAssets.of(pack)).vocabulary(with_added_tokens=False) for pack in (first, second))
    return bool(ours == theirs)


def check_draft(pack: Pack, target: Pack) -> None:
    kind_for(pack, Task.GENERATE)
    if not _have_same_tokens(pack, target):
        raise InputError(f"the draft model {pack.manifest.source.name} does not have the model's tokenizer")


class DraftModel:
    def __init__(self, forward: ForwardPass, target: ForwardPass) -> None:
        self._forward, self.lease = forward, forward.lease
        self._target_vocabulary = target.vocabulary
        self._vocabulary = min(target.vocabulary, self._forward.vocabulary)  # padding may differ
        self._caches: dict[TokenSequence, tuple[SequenceCache, list[int]]] = {}  # with the tokens that each holds

    def catch_up(self, sequence: TokenSequence, lookahead: int) -> bool:
        """Drop wrong guesses and read all but the last two tokens. False if it does not fit, or is not yet read."""
        forward, tokens = self._forward, sequence.tokens
        if sequence not in self._caches:
            self._caches[sequence] = forward.new_cache(), []
        cache, held = self._caches[sequence]
        agreed = min(len(held), len(tokens) - 1)
        # Only the last `lookahead` tokens that it holds can have been guesses.
        for position in range(max(len(held) - lookahead, 0), agreed):
            if held[position] != tokens[position]:
                agreed = position
                break
        cache.truncate(agreed)
        del held[agreed:]
        ahead = len(tokens) + lookahead - agreed
        if len(tokens) + lookahead > forward.context or cache.pages_needed(ahead) > forward.pool.free:
            return False
        goal = len(tokens) - _READ_WITH_FIRST_GUESS
        if len(held) < goal:  # one pass at a time, as the other streams wait for it
            unread = tokens[len(held) : min(len(held) + MAX_ROWS, goal)]
            forward.run([self._feed(sequence, unread, wanted=0)])
        return len(held) >= goal

    def guess(self, guessed: Mapping[TokenSequence, list[int]]) -> list[tuple[int, float]]:
        """The token that follows each sequence and its guesses so far, with this model's probability for it."""
        chunks = []
        for sequence, guesses in guessed.items():
            _, held = self._caches[sequence]
            unread = sequence.tokens[len(held) :] or guesses[-1:]
            chunks.append(self._feed(sequence, unread, wanted=1))
        results = []
        for (sequence, guesses), row in zip(guessed.items(), self._forward.run(chunks), strict=True):
            logits = np.full(self._target_vocabulary, -np.inf, np.float32)
            logits[: self._vocabulary] = row[: self._vocabulary]
            sequence.sampler.adjust(logits)
            # The same draw as the large model will make, so that the two agree as often as they can.
            token = sequence.sampler.choose(logits, len(sequence.tokens) + len(guesses))
            likely = logits[logits > logits.max() - _NEGLIGIBLE]
            results.append((token, math.exp(logits[token] - log_total(likely))))
        return results

    def has_room(self, streams: int) -> bool:
        """For one more step of this many streams."""
        return self._forward.pool.free >= streams * self._forward.layers

    def forget(self, sequence: TokenSequence) -> None:
        if sequence in self._caches:
            cache, _ = self._caches.pop(sequence)
            cache.release()

    def _feed(self, sequence: TokenSequence, tokens: list[int], wanted: int) -> Chunk:
        """A chunk of these tokens, which count as held from now on. One that this model lacks becomes its last."""
        cache, held = self._caches[sequence]
        held += tokens
        return Chunk([min(token, self._vocabulary - 1) for token in tokens], cache, wanted)
