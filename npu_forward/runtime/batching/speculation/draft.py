"""A small model that runs ahead of the large one."""

from collections.abc import Mapping

import numpy as np

from npu_forward.errors import InputError
from npu_forward.kernels.backends.cpu import CpuBackend
from npu_forward.packs.format.names import TOKENIZER
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching.sequence import TokenSequence
from npu_forward.runtime.cache.pages import SequenceCache
from npu_forward.runtime.device.launcher import Launcher
from npu_forward.runtime.models.decoder.attention import Chunk
from npu_forward.runtime.models.decoder.forward import MAX_ROWS, ForwardPass
from npu_forward.runtime.models.whisper.config import is_speech
from npu_forward.runtime.options import LoadOptions
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer


def _have_same_tokens(first: Pack, second: Pack) -> bool:
    if first.manifest.files.get(TOKENIZER) == second.manifest.files.get(TOKENIZER):
        return True
    ours, theirs = (Tokenizer(TextAssets.of(pack)).vocabulary(with_added_tokens=False) for pack in (first, second))
    return bool(ours == theirs)


class DraftModel:
    """Runs on the CPU, on the large model's threads, with a KV pool of its own."""

    def __init__(self, pack: Pack, target: ForwardPass, options: LoadOptions) -> None:
        if is_speech(pack.manifest.config) or not _have_same_tokens(pack, target.pack):
            raise InputError(f"the draft model {pack.manifest.source.name} does not have the model's tokenizer")
        team = target.launcher.team
        self._forward = ForwardPass(pack, Launcher(team, CpuBackend(team)), LoadOptions(kv_pool_mb=options.kv_pool_mb))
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
        for position in range(max(len(held) - lookahead, 0), agreed):
            if held[position] != tokens[position]:
                agreed = position
                break
        cache.truncate(agreed)
        del held[agreed:]
        ahead = len(tokens) + lookahead - agreed
        if len(tokens) + lookahead > forward.context or cache.pages_needed(ahead) > forward.pool.free:
            return False
        if len(held) < len(tokens) - 2:  # one pass at a time, as the other streams wait for it
            forward.run([self._chunk(sequence, tokens[len(held) : min(len(held) + MAX_ROWS, len(tokens) - 2)], 0)])
        return len(held) >= len(tokens) - 2

    def guess(self, guessed: Mapping[TokenSequence, list[int]]) -> list[tuple[int, float]]:
        """The token that follows each sequence and its guesses so far, with this model's probability for it."""
        unread = {sequence: sequence.tokens[len(self._caches[sequence][1]) :] for sequence in guessed}
        chunks = [self._chunk(sequence, unread[sequence] or guesses[-1:], 1) for sequence, guesses in guessed.items()]
        results = []
        for (sequence, guesses), row in zip(guessed.items(), self._forward.run(chunks), strict=True):
            logits = np.full(self._target_vocabulary, -np.inf, np.float32)
            logits[: self._vocabulary] = row[: self._vocabulary]
            sequence.sampler.adjust(logits)
            # The same draw as the large model will make, so that the two agree as often as they can.
            token = sequence.sampler.choose(logits, len(sequence.tokens) + len(guesses))
            peak = logits.max()
            total = np.exp(logits[logits > peak - 8] - peak).sum()
            results.append((token, float(np.exp(logits[token] - peak) / total)))
        return results

    def has_room(self, streams: int) -> bool:
        """For one more step of this many streams."""
        return self._forward.pool.free >= streams * self._forward.layers

    def forget(self, sequence: TokenSequence) -> None:
        if sequence in self._caches:
            self._caches.pop(sequence)[0].release()

    def _chunk(self, sequence: TokenSequence, tokens: list[int], wanted: int) -> Chunk:
        cache, held = self._caches[sequence]
        held += tokens
        return Chunk([min(token, self._vocabulary - 1) for token in tokens], cache, wanted)
