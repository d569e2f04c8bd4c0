"""Whether a recording's file is cut short. FFmpeg decodes what is there, and seldom says that more should be."""

import os
from typing import IO, Any

import av

_HEAD_BYTES = 1 << 20  # an MP3's header comes after its tags, which may hold a picture
_TAIL_BYTES = 1 << 16  # more than an Ogg page
_UNKNOWN_SIZE = 0x7F000000  # programs that write to a pipe put this or more where the size belongs
_SLACK_SECONDS = 0.5  # by which a whole file's sound may fall short of its declared length
_DECLARE_THEIR_LENGTH = {"flac", "matroska", "mov"}  # for other formats, FFmpeg may only be estimating it

_ID3_HEADER_BYTES = 10
_XING_SEARCH_BYTES = 64  # its mark lies this near the start of the first frame
_XING_HAS_FRAMES, _XING_HAS_BYTES = 1, 2
_OGG_PAGE, _OGG_FLAGS_AT, _OGG_IS_LAST_PAGE = b"OggS", 5, 4


class WatchedFile:
    """A file for FFmpeg to read, which can then say whether it was whole. A pipe cannot be read twice, so it keeps
    the first and the last bytes that pass.

    It has no name, so that FFmpeg goes by the content, and takes no name for a pattern or an address.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seekable, self.seek, self.tell = file.seekable, file.seek, file.tell
        self._head, self._tail = bytearray(), b""
        self._size = 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        if not self.seekable():
            self._head += data[: _HEAD_BYTES - len(self._head)]
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            self._size += len(data)
        return data

    def lacks_its_end(self) -> bool:
        """Ask once FFmpeg has finished with it."""
        if self.seekable():
            self._size = self.seek(0, os.SEEK_END)
            self._head = bytearray(self._bytes_at(0, _HEAD_BYTES))
            self._tail = self._bytes_at(max(self._size - _TAIL_BYTES, 0), _TAIL_BYTES)
        if self._head.startswith(_OGG_PAGE):
            return not _has_last_ogg_page(self._tail)
        return self._size < _declared_bytes(bytes(self._head))

    def _bytes_at(self, offset: int, count: int) -> bytes:
        self.seek(offset)
        return self._file.read(count)


def is_shorter_than_declared(container: Any, stream: Any, seconds: float) -> bool:
    """For formats that declare their length in time. `seconds` is how much of the stream was decoded."""
    format_name = container.format.name.partition(",")[0]
    if format_name not in _DECLARE_THEIR_LENGTH:
        return False
    if stream.duration:
        declared = stream.duration * stream.time_base
    elif len(container.streams) == 1 and container.duration:
        declared = (container.duration - (container.start_time or 0)) / av.time_base
    else:
        return False
    return bool(seconds + _SLACK_SECONDS < declared)


def _declared_bytes(head: bytes) -> int:
    """How many bytes the file has at least, by its header, or 0 if it does not say."""
    match head[:4]:
        case b"RIFF":  # WAV
            size = int.from_bytes(head[4:8], "little")
        case b"FORM":  # AIFF
            size = int.from_bytes(head[4:8], "big")
        case b".snd":  # Sun's AU
            size = int.from_bytes(head[8:12], "big")
        case b"RF64":  # WAV past 4 GB. On a pipe, this size is left at 0.
            return int.from_bytes(head[20:28], "little")
        case _:
            return _declared_mp3_bytes(head)
    return size if size < _UNKNOWN_SIZE else 0


def _declared_mp3_bytes(head: bytes) -> int:
    """Most encoders put a Xing header in the first frame: a mark, flags, and then the counts that the flags name."""
    tag_bytes = 0
    if head.startswith(b"ID3"):
        for byte in head[6:_ID3_HEADER_BYTES]:  # the tag's size, seven bits to a byte
            tag_bytes = tag_bytes << 7 | byte
        tag_bytes += _ID3_HEADER_BYTES
    frame = head[tag_bytes : tag_bytes + _XING_SEARCH_BYTES]
    mark_at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if not frame.startswith(b"\xff") or mark_at < 0:
        return 0
    flags = int.from_bytes(frame[mark_at + 4 : mark_at + 8])
    if not flags & _XING_HAS_BYTES:
        return 0
    size_at = mark_at + (12 if flags & _XING_HAS_FRAMES else 8)
    return int.from_bytes(frame[size_at : size_at + 4])


def _has_last_ogg_page(tail: bytes) -> bool:
    page_at = tail.rfind(_OGG_PAGE)
    if page_at < 0:  # something else follows the sound, such as a large tag
        return True
    flags = int.from_bytes(tail[page_at + _OGG_FLAGS_AT :][:1])
    return bool(flags & _OGG_IS_LAST_PAGE)
