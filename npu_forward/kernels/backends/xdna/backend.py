"""Launches on the NPU: padding and splitting, resident weights, and what happens after a fault."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import LaunchError
from npu_forward.kernels.backends.contract import KernelFamily
from npu_forward.kernels.backends.xdna.checksum import Checksums
from npu_forward.kernels.backends.xdna.manifest import BuiltFamily, KernelManifest, Tile
from npu_forward.kernels.backends.xdna.system import HEAP_BYTES, MEMLOCK_CURE, locked_bytes, memlock_limit
from npu_forward.kernels.backends.xdna.verification import Verifier
from npu_forward.kernels.backends.xdna.xrt import Buffer, Card, Context, Stream
from npu_forward.kernels.launch.weights import Weights
from npu_forward.kernels.program.team import Team
from npu_forward.log import logger
from npu_forward.machine import available_bytes

_SPARE_LOCKED = 4 << 20  # for XRT's command buffers
_SPARE_MEMORY = 512 << 20
_SECONDS_BETWEEN_REBUILDS = 3600


class _Piece(NamedTuple):
    """One tile of a matrix on the device."""

    buffer: Buffer
    check: NDArray[np.int64]


class _Session:
    """The contexts, streams and shared buffers. They go together, since on XDNA1 freeing one context can break
    the others."""

    def __init__(self, card: Card, rows: int, tiles: Collection[Tile]) -> None:
        self.activations = Buffer(card, rows * max(tile.inputs for tile in tiles))
        self.sums = Buffer(card, rows * max(tile.outputs for tile in tiles) * 4)
        self.visitor = Buffer(card, max(tile.inputs * tile.outputs for tile in tiles))  # weights that do not stay
        self.size = sum(len(buffer.bytes) for buffer in (self.activations, self.sums, self.visitor))
        self.contexts: dict[int, Context] = {}
        self.streams: dict[tuple[int, Tile], Stream] = {}

    def send_rows(self, activations: NDArray[np.int8], tile: Tile) -> None:
        """Only the live rows. What is left in the padding meets zero weights, or rows that nobody reads."""
        rows, inputs = activations.shape
        self.activations.bytes[: rows * tile.inputs].reshape(rows, -1)[:, :inputs] = activations
        self.activations.send(rows * tile.inputs)


def _send_weights(matrix: NDArray[np.int8], tile: Tile, buffer: Buffer) -> None:
    outputs, inputs = matrix.shape
    padded = buffer.bytes[: tile.inputs * tile.outputs].reshape(tile.outputs, tile.inputs)
    padded[:outputs, :inputs] = matrix
    padded[:outputs, inputs:] = 0
    buffer.send(padded.size)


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
        retries: bool = False,
    ) -> None:
        """For matrices of these (inputs, outputs). With `retries`, the first fault in an hour is not an error."""
        self.families = tuple(KernelFamily(family.rows, family.physical_rows) for family in kernels.families)
        self.identity = f"{card.identity}, kernels {kernels.toolchain} {self.families} {kernels.limits}"
        self.resident_bytes = self.faults = 0
        self._card, self._verifier, self._retries = card, verifier, retries
        self._built = {family.physical_rows: family for family in kernels.families}
        self._paths: dict[str, Path] = {}  # of the kernels' files, by name
        self._tiles: dict[tuple[int, int], Tile] = {}
        self._sizes: dict[tuple[int, int], int] = {}  # bytes on the device
        self._checksums = Checksums(team, kernels.limits.max_outputs)
        self._held: dict[Weights, list[_Piece]] = {}
        self._launched: set[Weights] = set()
        self._session: _Session | None = None
        self._rebuilt: float | None = None
        self._memory_budget = available_bytes() // 2  # the pack's own copy and the KV cache need the rest
        self._is_full = False
        self.add_kernels(folder, kernels, shapes)

    def add_kernels(self, folder: Path, kernels: KernelManifest, shapes: Collection[tuple[int, int]]) -> None:
        """Serve another model's shapes on the same contexts. Its kernels must be from the same toolchain."""
        self._paths |= {file.name: folder / file.name for file in kernels.files}
        for family in kernels.families:
            known = self._built[family.physical_rows]
            self._built[family.physical_rows] = known.model_copy(update={"streams": family.streams | known.streams})
        for shape in shapes:
            if shape not in self._tiles and kernels.serves(*shape):
                tile = self._tiles[shape] = kernels.limits.tile(*shape)
                self._sizes[shape] = len(tile.corners(*shape)) * tile.inputs * tile.outputs
                self._session = None  # its buffers may be too small now
        self._open_session()  # first, so that weights cannot take its room
        self._room = self._measure_room()

    def holds(self, weights: Weights) -> bool:
        return weights in self._held

    def is_resident(self, weights: Weights) -> bool:
        if weights in self._held:
            return True
        size = self._sizes.get((weights.inputs, weights.outputs))
        if size and size > self._room and not self._is_full:
            self._is_full = True
            rest = "stay on the CPU" if self._retries else "are uploaded for each launch, which is slow"
            cure = "" if memlock_limit() is None else f"; to lift the memlock limit, {MEMLOCK_CURE}"
            megabytes = (self.resident_bytes + self._room) >> 20
            logger().warning(f"the NPU has room for {megabytes} MB of weights, and the rest {rest}{cure}")
        return size is not None and size <= self._room

    def release(self, weights: Weights) -> None:
        self._launched.discard(weights)
        if self._held.pop(weights, None):
            self.resident_bytes -= self._sizes[weights.inputs, weights.outputs]
            self._room += self._sizes[weights.inputs, weights.outputs]

    def upload(self, weights: Weights) -> bool:
        if weights in self._held:
            return True
        self._room = min(self._room, self._measure_room())
        if not self.is_resident(weights):
            return False
        shape = weights.inputs, weights.outputs
        tile = self._tiles[shape]
        try:
            buffers = [Buffer(self._card, tile.inputs * tile.outputs) for _ in tile.corners(*shape)]
        except LaunchError:  # something else has locked memory meanwhile
            self._room = 0
            return self.is_resident(weights)
        matrix = weights.untiled()
        corners = zip(tile.corners(*shape), buffers, strict=True)
        self._held[weights] = [self._piece(matrix, tile, corner, buffer) for corner, buffer in corners]
        self.resident_bytes += self._sizes[shape]
        self._room -= self._sizes[shape]
        return True

    def launch(
        self, family: KernelFamily, weights: Weights, activations: NDArray[np.int8], sums: NDArray[np.int32]
    ) -> bool:
        if len(activations) > family.physical_rows:
            raise ValueError(f"{len(activations)} rows do not fit a {family.physical_rows}-row launch")
        try:
            return self._launch(self._built[family.physical_rows], weights, activations, sums)
        except BaseException as error:
            self._abandon(weights)
            if not isinstance(error, LaunchError):
                raise
            self.faults += 1
            now = time.monotonic()
            if not self._retries or (self._rebuilt is not None and now - self._rebuilt < _SECONDS_BETWEEN_REBUILDS):
                raise
            self._rebuilt, fault = now, str(error)
        # Out here, where no traceback keeps the old contexts alive.
        self.launch(family, weights, activations, sums)
        logger().warning(f"{fault}; its context was rebuilt and the launch repeated")
        return False

    def verify(self) -> int:
        """Verify every stream now, and return how many there are."""
        session = self._open_session()
        for family in self._built.values():
            for tile in sorted(set(self._tiles.values())):
                self._stream(session, family, tile)
        return len(session.streams)

    def close(self) -> None:
        self._session = None
        self._held.clear()
        self.resident_bytes = self._room = 0

    def _launch(
        self, family: BuiltFamily, weights: Weights, activations: NDArray[np.int8], sums: NDArray[np.int32]
    ) -> bool:
        shape = weights.inputs, weights.outputs
        if shape not in self._tiles:
            raise LaunchError(f"there is no NPU kernel for {weights.name}; run `npu-kit kernels -m MODEL`")
        tile, session = self._tiles[shape], self._open_session()
        stream = session.streams.get((family.physical_rows, tile))
        warm = stream is not None and weights in self._launched
        stream = stream or self._stream(session, family, tile)
        matrix = None if self.upload(weights) else weights.untiled()
        for number, (left, top) in enumerate(tile.corners(*shape)):
            if matrix is None:
                piece = self._held[weights][number]
            else:
                piece = self._piece(matrix, tile, (left, top), session.visitor)
            rows = activations[:, left : left + tile.inputs]
            if top == 0:
                session.send_rows(rows, tile)
            stream.launch(piece.buffer)
            session.sums.receive(len(rows) * tile.outputs * 4)
            part = sums[:, top : top + tile.outputs]
            if not self._checksums.collect(session.sums.address, tile, rows, piece.check, part, adds=left > 0):
                raise LaunchError(f"the NPU computed wrong numbers for {weights.name}")
        if matrix is None:
            self._launched.add(weights)
        return warm

    def _piece(self, matrix: NDArray[np.int8], tile: Tile, corner: tuple[int, int], buffer: Buffer) -> _Piece:
        left, top = corner
        part = matrix[top : top + tile.outputs, left : left + tile.inputs]
        _send_weights(part, tile, buffer)
        return _Piece(buffer, self._checksums.of(part))

    def _open_session(self) -> _Session:
        if self._session is None:
            self._session = _Session(self._card, max(self._built), self._tiles.values())
        return self._session

    def _stream(self, session: _Session, family: BuiltFamily, tile: Tile) -> Stream:
        rows = family.physical_rows
        if rows not in session.contexts:
            session.contexts[rows] = Context(self._card, self._paths[family.xclbin.name])
        try:
            instructions = self._paths[family.streams[str(tile)].name].read_bytes()
        except OSError as error:
            raise LaunchError(f"the NPU kernels have changed since they were loaded ({error})") from None
        stream = Stream(session.contexts[rows], instructions, session.activations, session.sums)

        def multiply(activations: NDArray[np.int8], matrix: NDArray[np.int8]) -> NDArray[np.int32]:
            _send_weights(matrix, tile, session.visitor)
            session.send_rows(activations, tile)
            stream.launch(session.visitor)
            session.sums.receive(rows * tile.outputs * 4)
            return session.sums.bytes.view(np.int32)[: rows * tile.outputs].reshape(rows, -1).copy()

        self._verifier.require(family, tile, multiply)
        session.streams[rows, tile] = stream
        return stream

    def _abandon(self, weights: Weights) -> None:
        """Stop using all that a failed launch touched. If it hangs, it keeps those buffers alive itself."""
        self._session = None
        self.release(weights)

    def _measure_room(self) -> int:
        room = min(self._memory_budget - self.resident_bytes, available_bytes() - _SPARE_MEMORY)
        if (limit := memlock_limit()) is not None:
            own = HEAP_BYTES + self._open_session().size + self.resident_bytes
            room = min(room, limit - max(own, locked_bytes()) - _SPARE_LOCKED)
        return max(room, 0)
