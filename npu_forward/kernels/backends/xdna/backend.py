"""Launches on the NPU: resident weights, runs in flight, and what is given up after a fault."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import LaunchError
from npu_forward.kernels.backends.contract import Flight, KernelFamily, check_rows, first_columns
from npu_forward.kernels.backends.xdna.checksum import Checksums
from npu_forward.kernels.backends.xdna.manifest import KernelManifest
from npu_forward.kernels.backends.xdna.session import Lane, Session, send_weights
from npu_forward.kernels.backends.xdna.system import HEAP_BYTES, MEMLOCK_CURE, locked_bytes, memlock_limit
from npu_forward.kernels.backends.xdna.tiling import TileBlock, Tiling
from npu_forward.kernels.backends.xdna.verification import Verifier
from npu_forward.kernels.backends.xdna.xrt import Buffer, Card, Stream
from npu_forward.kernels.launch.weights import Weights
from npu_forward.kernels.program.team import Team
from npu_forward.log import logger
from npu_forward.machine import available_bytes

_SPARE_LOCKED = 4 << 20  # for XRT's command buffers
_SPARE_MEMORY = 512 << 20
_MOST_LANES = 2  # each locks up to 18 MB, and two hold every layer of an 8B model


class _Sent(NamedTuple):
    """One block of a matrix on the device."""

    buffer: Buffer
    checks: dict[int, NDArray[np.int64]]  # by the number of its columns that a run takes


class _Held(NamedTuple):
    """A matrix's leading columns on the device."""

    ends: set[int]  # the counts of columns that a launch can take
    blocks: dict[tuple[int, int], _Sent]  # by their corners
    size: int


class _Run(NamedTuple):
    block: TileBlock
    lane: Lane
    stream: Stream
    sent: _Sent


def _wait_for_all(runs: list[_Run]) -> None:
    """Even if one fails. An `ExitStack` would leave its exception in a cycle, and so keep the contexts open."""
    if runs:
        try:
            runs[0].stream.wait()
        finally:
            _wait_for_all(runs[1:])


class XdnaBackend:
    name = "xdna"
    pays_for_padding = True
    has_contexts = True

    def __init__(
        self,
        team: Team,
        card: Card,
        folder: Path,
        kernels: KernelManifest,
        shapes: Collection[tuple[int, int]],
        verifier: Verifier,
        beside_cpu: bool = False,
    ) -> None:
        """For matrices of these (inputs, outputs). `beside_cpu` is whether those without room can stay behind."""
        self.families = tuple(KernelFamily(family.rows, family.physical_rows) for family in kernels.families)
        self.identity = f"{card.identity}, kernels {kernels.toolchain} {self.families} {kernels.limits}"
        self.resident_bytes = 0
        self.checksums = Checksums(team, kernels.limits.max_outputs)
        self._card, self._verifier, self._beside_cpu = card, verifier, beside_cpu
        self._built = {family.physical_rows: family for family in kernels.families}
        self._paths: dict[str, Path] = {}  # of the kernels' files, by name
        self._tilings: dict[tuple[int, int], Tiling] = {}
        self._lanes = 1
        self._held: dict[Weights, _Held] = {}
        self._launched: set[Weights] = set()
        self._session: Session | None = None
        self._memory_budget = available_bytes() // 2  # the pack's own copy and the KV cache need the rest
        self._has_said_full = False
        self.add_kernels(folder, kernels, shapes)

    def add_kernels(self, folder: Path, kernels: KernelManifest, shapes: Collection[tuple[int, int]]) -> None:
        """Serve another model's shapes on the same contexts. Its kernels must be from the same toolchain."""
        self._paths |= {file.name: folder / file.name for file in kernels.files}
        for family in kernels.families:
            known = self._built[family.physical_rows]
            self._built[family.physical_rows] = known.model_copy(update={"streams": family.streams | known.streams})
        for inputs, outputs in shapes:
            if (inputs, outputs) not in self._tilings and kernels.serves(inputs, outputs):
                tiling = self._tilings[inputs, outputs] = Tiling(inputs, outputs, kernels.limits, kernels.tiles)
                self._lanes = max(self._lanes, min(len(tiling.blocks(outputs)), _MOST_LANES))
                self._session = None  # its buffers may be too small now
        self._open_session()  # first, so that weights cannot take its room
        self._room = self._measure_room()

    def cuts(self, weights: Weights) -> tuple[int, ...]:
        return self._tiling(weights).cuts

    def held_outputs(self, weights: Weights) -> int:
        return max(self._held[weights].ends) if weights in self._held else 0

    def is_resident(self, weights: Weights) -> bool:
        if weights in self._held:
            return True
        tiling = self._tilings.get((weights.inputs, weights.outputs))
        return tiling is not None and self._has_room(tiling.size(weights.outputs))

    def release(self, weights: Weights) -> None:
        self._launched.discard(weights)
        if held := self._held.pop(weights, None):
            self.resident_bytes -= held.size
            self._room += held.size

    def upload(self, weights: Weights, outputs: int) -> bool:
        if weights in self._held and outputs in self._held[weights].ends:
            return True
        tiling = self._tiling(weights)
        size, replaced = tiling.size(outputs), self._held[weights].size if weights in self._held else 0
        self._room = min(self._room, self._measure_room())
        if not self._has_room(size - replaced):
            return False
        self.release(weights)
        try:
            buffers = {block: Buffer(self._card, block.tile.size) for block in tiling.blocks(outputs)}
        except LaunchError:  # something else has locked memory meanwhile
            self._room = 0
            return self._has_room(size)
        matrix, ends = first_columns(weights, outputs).untiled(), {cut for cut in tiling.cuts if cut < outputs}
        blocks = {block.corner: self.send(matrix, block, buffer, ends) for block, buffer in buffers.items()}
        self._held[weights] = _Held(ends | {outputs}, blocks, size)
        self.resident_bytes += size
        self._room -= size
        return True

    def start(
        self, family: KernelFamily, weights: Weights, activations: NDArray[np.int8], sums: NDArray[np.int32]
    ) -> Flight:
        rows, outputs = sums.shape
        check_rows(family, rows)
        blocks = self._tiling(weights).blocks(outputs)
        with self.guarding(weights):
            session, built = self._open_session(), self._built[family.physical_rows]
            has_streams = all(session.has_streams(built, block.tile) for block in blocks)
            streams = [session.streams(built, block.tile) for block in blocks]
            held = self._held[weights] if self.upload(weights, outputs) else None
            is_warm = has_streams and weights in self._launched
            if held:
                self._launched.add(weights)
            flight = _XdnaFlight(self, session, weights, held, activations, sums, is_warm)
            flight.begin(list(zip(blocks, streams, strict=True)))
        return flight

    def verify(self) -> int:
        """Verify every stream now, and return how many there are."""
        session = self._open_session()
        tiles = sorted({tile for tiling in self._tilings.values() for tile in tiling.tiles})
        for family in self._built.values():
            for tile in tiles:
                session.streams(family, tile)
        return len(self._built) * len(tiles)

    def close(self) -> None:
        self._session = None
        self._held.clear()
        self.resident_bytes = self._room = 0

    def send(self, matrix: NDArray[np.int8], block: TileBlock, buffer: Buffer, cuts: Collection[int] = ()) -> _Sent:
        """One block of a matrix, with check vectors for all of it and for each of `cuts` that falls inside it."""
        part = matrix[block.output_range, block.input_range]
        send_weights(part, block.tile, buffer)
        ends = {cut - block.first_output for cut in cuts if 0 < cut - block.first_output < block.outputs}
        return _Sent(buffer, self.checksums.of(part, ends | {block.outputs}))

    @contextlib.contextmanager
    def guarding(self, weights: Weights) -> Iterator[None]:
        """Stop using all that a failed launch touched. If it hangs, it keeps those buffers alive itself."""
        try:
            yield
        except BaseException:
            self._session = None
            self.release(weights)
            raise

    def _tiling(self, weights: Weights) -> Tiling:
        if (weights.inputs, weights.outputs) not in self._tilings:
            raise LaunchError(f"there is no NPU kernel for {weights.name}; run `npu-kit kernels -m MODEL`")
        return self._tilings[weights.inputs, weights.outputs]

    def _open_session(self) -> Session:
        if self._session is None or self._session.is_busy:  # Ctrl-C can fall between a start and its wait
            self._session = None  # so that its locked memory is free for the next
            tiles = [tiling.whole for tiling in self._tilings.values()]
            self._session = Session(self._card, self._paths, self._verifier, max(self._built), tiles, self._lanes)
        return self._session

    def _has_room(self, size: int) -> bool:
        if size > self._room and not self._has_said_full:
            self._has_said_full = True
            rest = "stay on the CPU" if self._beside_cpu else "are uploaded for each launch, which is slow"
            cure = "" if memlock_limit() is None else f"; to lift the memlock limit, {MEMLOCK_CURE}"
            megabytes = (self.resident_bytes + self._room) >> 20
            logger().warning(f"the NPU has room for {megabytes} MB of weights, and the rest {rest}{cure}")
        return size <= self._room

    def _measure_room(self) -> int:
        room = min(self._memory_budget - self.resident_bytes, available_bytes() - _SPARE_MEMORY)
        if (limit := memlock_limit()) is not None:
            own = HEAP_BYTES + self._open_session().size + self.resident_bytes
            room = min(room, limit - max(own, locked_bytes()) - _SPARE_LOCKED)
        return max(room, 0)


class _XdnaFlight:
    """A run for each block. As many as there are lanes go at once, and any others while the sums are collected."""

    def __init__(
        self,
        backend: XdnaBackend,
        session: Session,
        weights: Weights,
        held: _Held | None,
        activations: NDArray[np.int8],
        sums: NDArray[np.int32],
        is_warm: bool,
    ) -> None:
        self.is_warm = is_warm
        self._backend, self._session, self._weights, self._held = backend, session, weights, held
        self._activations, self._sums = activations, sums
        # Weights that do not stay have one buffer to pass through, a block at a time.
        self._visiting = None if held else first_columns(weights, sums.shape[1]).untiled()
        self._lanes = session.lanes if held else session.lanes[:1]
        self._to_start: list[tuple[TileBlock, list[Stream]]] = []  # with a stream for each lane
        self._running: list[_Run] = []

    def begin(self, blocks: list[tuple[TileBlock, list[Stream]]]) -> None:
        self._session.is_busy, self._to_start = True, blocks
        self._start_next()

    def wait(self) -> None:
        with self._backend.guarding(self._weights):
            _wait_for_all(self._running)

    def collect(self) -> None:
        with self._backend.guarding(self._weights):
            self._collect_running()
            while self._to_start:
                self._start_next()
                self.wait()
                self._collect_running()
        self._session.is_busy = False

    def _start_next(self) -> None:
        self._running = []
        for number, lane in enumerate(self._lanes[: len(self._to_start)]):
            block, streams = self._to_start.pop(0)
            self._running.append(_Run(block, lane, streams[number], self._sent(block)))
            lane.send_rows(self._activations[:, block.input_range], block.tile)
        try:
            for run in self._running:
                run.stream.start(run.sent.buffer)
        except BaseException:
            self.wait()  # for those that did start
            raise

    def _sent(self, block: TileBlock) -> _Sent:
        if self._held:
            return self._held.blocks[block.corner]
        assert self._visiting is not None
        return self._backend.send(self._visiting, block, self._session.visitor)

    def _collect_running(self) -> None:
        for block, lane, _, sent in self._running:
            rows, sums = self._activations[:, block.input_range], self._sums[:, block.output_range]
            lane.receive_sums(len(rows), block.tile)
            check, adds = sent.checks[block.outputs], block.first_input > 0
            if not self._backend.checksums.collect(lane.sums.address, block.tile.outputs, rows, check, sums, adds):
                raise LaunchError(f"the NPU computed wrong numbers for {self._weights.name}")
