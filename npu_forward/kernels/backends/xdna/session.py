"""The hardware contexts, instruction streams and shared buffers that launches use."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import LaunchError
from npu_forward.kernels.backends.xdna.manifest import SUM_BYTES, BuiltFamily, Tile
from npu_forward.kernels.backends.xdna.verification import Verifier
from npu_forward.kernels.backends.xdna.xrt import Buffer, Card, Context, Stream


def send_weights(matrix: NDArray[np.int8], tile: Tile, buffer: Buffer) -> None:
    outputs, inputs = matrix.shape
    padded = buffer.bytes[: tile.size].reshape(tile.outputs, tile.inputs)
    padded[:outputs, :inputs] = matrix
    padded[:outputs, inputs:] = 0
    buffer.send(tile.size)


class Lane:
    """The buffers of one run in flight."""

    def __init__(self, card: Card, rows: int, tiles: Collection[Tile]) -> None:
        self.activations = Buffer(card, rows * max(tile.inputs for tile in tiles))
        self.sums = Buffer(card, rows * max(tile.outputs for tile in tiles) * SUM_BYTES)
        self.size = len(self.activations.bytes) + len(self.sums.bytes)

    def send_rows(self, activations: NDArray[np.int8], tile: Tile) -> None:
        """Only the live rows. What is left in the padding meets zero weights, or rows that nobody reads."""
        rows, inputs = activations.shape
        self.activations.bytes[: rows * tile.inputs].reshape(rows, -1)[:, :inputs] = activations
        self.activations.send(rows * tile.inputs)

    def receive_sums(self, rows: int, tile: Tile) -> None:
        self.sums.receive(rows * tile.outputs * SUM_BYTES)


class Session:
    """All of it is freed together, since on XDNA1 freeing one context can break the others."""

    def __init__(
        self, card: Card, paths: Mapping[str, Path], verifier: Verifier, rows: int, tiles: Collection[Tile], lanes: int
    ) -> None:
        """For launches of up to `rows` rows on these tiles. `paths` are those of the kernels' files, by name."""
        self._card, self._paths, self._verifier = card, paths, verifier
        self.lanes = [Lane(card, rows, tiles) for _ in range(lanes)]
        self.visitor = Buffer(card, max(tile.size for tile in tiles))  # for weights that do not stay
        self.size = sum(lane.size for lane in self.lanes) + len(self.visitor.bytes)
        self.is_busy = False  # from the start of a launch until its sums are collected
        self._contexts: dict[int, Context] = {}  # by physical rows
        self._streams: dict[tuple[int, Tile], list[Stream]] = {}

    def has_streams(self, family: BuiltFamily, tile: Tile) -> bool:
        return (family.physical_rows, tile) in self._streams

    def streams(self, family: BuiltFamily, tile: Tile) -> list[Stream]:
        """A tile's stream, verified, and bound to each lane. Nothing may be in flight the first time."""
        rows = family.physical_rows
        if (rows, tile) not in self._streams:
            if rows not in self._contexts:
                self._contexts[rows] = Context(self._card, self._paths[family.xclbin.name])
            try:
                instructions = self._paths[family.streams[str(tile)].name].read_bytes()
            except OSError as error:
                raise LaunchError(f"the NPU kernels have changed since they were loaded ({error})") from None
            streams = [Stream(self._contexts[rows], instructions, lane.activations, lane.sums) for lane in self.lanes]
            self._verify(family, tile, streams[0])
            self._streams[rows, tile] = streams
        return self._streams[rows, tile]

    def _verify(self, family: BuiltFamily, tile: Tile, stream: Stream) -> None:
        lane, rows = self.lanes[0], family.physical_rows

        def multiply(activations: NDArray[np.int8], matrix: NDArray[np.int8]) -> NDArray[np.int32]:
            send_weights(matrix, tile, self.visitor)
            lane.send_rows(activations, tile)
            stream.start(self.visitor)
            stream.wait()
            lane.receive_sums(rows, tile)
            return lane.sums.bytes.view(np.int32)[: rows * tile.outputs].reshape(rows, -1).copy()

        self._verifier.require(family, tile, multiply)
