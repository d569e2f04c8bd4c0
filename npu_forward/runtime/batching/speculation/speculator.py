"""Gathers guesses, lets the scheduler choose among them, and learns from what came of them."""

import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from npu_forward.runtime.batching.sequence import TokenSequence
from npu_forward.runtime.batching.speculation.draft import DraftModel
from npu_forward.runtime.batching.speculation.lookup import Lookup
from npu_forward.scheduler.drafting import MAX_GUESSES, Acceptance, PassCosts, choose_lengths, is_worth_drafting

_LONG_MATCH = 12  # tokens; longer matches are not told apart
_SURE = 0.75  # a lookup this likely needs no draft model
_NOT_WORTH_A_ROW = 0.04
_PASSES_BETWEEN_TRIALS = 64  # of a draft model that has not been paying
_LEAST_TIMINGS = 2  # of the draft model's pass, before its cost is believed
_CONFIDENCE_BANDS = 8  # a draft's guesses have an acceptance rate for each band of its own probability


class Guess(NamedTuple):
    token: int
    kinds: tuple[Hashable, ...]  # whose acceptance rates learn from it
    chance: float  # if the guesses before it are right


class Speculator:
    def __init__(self, draft: DraftModel | None = None) -> None:
        self._draft = draft
        self._costs, self._acceptance = PassCosts(), Acceptance()
        self._draft_seconds: deque[float] = deque(maxlen=5)
        self._passes_without_draft = 0
        self._lookups: dict[TokenSequence, Lookup] = {}
        # The chains of guesses for the pass under way, each with its sequence and the position of its first guess.
        self._unjudged: list[tuple[TokenSequence, int, list[Guess]]] = []

    def propose(self, sequences: Sequence[TokenSequence]) -> list[list[int]]:
        """Guesses at each sequence's next tokens, for a pass in which all of them decode."""
        self._unjudged = []
        if not self._costs:  # no pass has been timed yet
            return [[] for _ in sequences]
        chains = {sequence: self._look_up(sequence) for sequence in sequences}
        spent = self._run_draft(self._draft, chains) if self._draft else 0
        self._unjudged = [(sequence, len(sequence.tokens), chain) for sequence, chain in chains.items()]
        if not any(chain and chain[0].chance > _NOT_WORTH_A_ROW for chain in chains.values()):
            return [[] for _ in sequences]
        lengths, _ = choose_lengths(_chances(chains), self._costs, spent)
        return [_tokens(chain[:length]) for chain, length in zip(chains.values(), lengths, strict=True)]

    def observe(self, rows: int, seconds: float) -> None:
        """Learn from a pass that has run.

        Guesses that got no row are judged too, as far as the new tokens reach. So a low rate can recover at no cost.
        """
        self._costs.record(rows, seconds)
        for sequence, start, chain in self._unjudged:
            for guess, token in zip(chain, sequence.tokens[start:], strict=False):
                for kind in guess.kinds:
                    self._acceptance.record(kind, guess.token == token)
                if guess.token != token:
                    break
        self._unjudged = []

    def forget(self, sequence: TokenSequence) -> None:
        self._lookups.pop(sequence, None)
        if self._draft:
            self._draft.forget(sequence)

    def close(self) -> None:
        if self._draft:
            self._draft.lease.close()

    def _look_up(self, sequence: TokenSequence) -> list[Guess]:
        if sequence not in self._lookups:
            self._lookups[sequence] = Lookup()
        tokens, matched = self._lookups[sequence].continuation(sequence.tokens, _room(sequence))
        chain = []
        reach = 1.0  # the chance that every guess so far is right
        for length, token in enumerate(tokens, matched):  # each right guess makes the match one longer
            length = min(length, _LONG_MATCH)
            chance = self._acceptance.rate(length, prior=length / (length + 3))
            chain.append(Guess(token, (length,), chance))
            reach *= chance
            if reach < _NOT_WORTH_A_ROW:
                break
        return chain

    def _run_draft(self, draft: DraftModel, chains: dict[TokenSequence, list[Guess]]) -> float:
        """Replace unsure lookups with the draft model's guesses while that pays. Returns the seconds spent."""
        unsure = [sequence for sequence, chain in chains.items() if not chain or chain[0].chance < _SURE]
        drafted: dict[TokenSequence, list[Guess]] = {sequence: [] for sequence in unsure if _room(sequence)}
        self._passes_without_draft += 1
        if not drafted:
            return 0
        on_trial = self._passes_without_draft > _PASSES_BETWEEN_TRIALS or len(self._draft_seconds) < _LEAST_TIMINGS
        if not on_trial and not self._pays(chains | drafted, list(drafted), spent=0):
            return 0
        self._passes_without_draft = 0
        active = [sequence for sequence in drafted if draft.catch_up(sequence, MAX_GUESSES)]
        looked_up = dict(chains)
        spent = 0.0
        while active and draft.has_room(len(active)):
            started = time.perf_counter()
            guesses = draft.guess({sequence: _tokens(drafted[sequence]) for sequence in active})
            self._draft_seconds.append(time.perf_counter() - started)
            spent += self._draft_seconds[-1]
            for sequence, (token, probability) in zip(active, guesses, strict=True):
                drafted[sequence].append(self._drafted_guess(token, probability))
                chains[sequence] = drafted[sequence]
            active = [sequence for sequence in active if len(drafted[sequence]) < _room(sequence)]
            if not self._pays(chains, active, spent):
                break
        for sequence, chain in looked_up.items():  # go back to a lookup that is likelier than the draft's guess
            if chain and chain[0].chance > chains[sequence][0].chance:
                chains[sequence] = chain
        return spent

    def _drafted_guess(self, token: int, probability: float) -> Guess:
        band = ("draft", int(probability * _CONFIDENCE_BANDS))
        chance = self._acceptance.rate(band, prior=0.2 + 0.75 * probability)
        return Guess(token, (band, "draft"), chance)

    def _pays(self, chains: dict[TokenSequence, list[Guess]], active: list[TokenSequence], spent: float) -> bool:
        """Whether one more pass of the draft model, for the `active` sequences, should save more than it takes."""
        usual = self._acceptance.rate("draft", prior=0.6)
        next_chances = [usual if sequence in active else 0.0 for sequence in chains]
        return is_worth_drafting(_chances(chains), next_chances, self._costs, spent, min(self._draft_seconds))


def _room(sequence: TokenSequence) -> int:
    """Guesses that fit before the answer's limit, leaving one token for the last row to bring."""
    return max(min(MAX_GUESSES, sequence.max_length - len(sequence.tokens) - 1), 0)


def _tokens(chain: list[Guess]) -> list[int]:
    return [guess.token for guess in chain]


def _chances(chains: dict[TokenSequence, list[Guess]]) -> list[list[float]]:
    return [[guess.chance for guess in chain] for chain in chains.values()]
