"""Opens video and sound files with PyAV (FFmpeg)."""

import contextlib
import hashlib
import importlib.util
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qvl.errors import QvlError
from qvl.files.stamps import file_digest, size_and_time

# Allow only self-contained formats. FFmpeg would also follow playlists and scripts to other files and hosts.
_ONLY_SELF_CONTAINED = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,apng,wav,aiff,caf,mp3,aac,flac,amr",
    "protocol_whitelist": "none",
}


@dataclass(frozen=True)
class Recording:
    """A video or sound file, as bytes or as a path. A path is not loaded, since the file may be larger than memory."""

    content: Path | bytes
    digest: bytes
    stamp: tuple[int, ...] = ()  # the file's size and modification time when it was hashed

    @staticmethod
    def of(content: Path | bytes, name: str) -> "Recording":
        """Make a recording by hashing the content. Raise `QvlError` if PyAV is not installed."""
        if not importlib.util.find_spec("av"):
            raise QvlError(f"{name} is video or sound, which needs qvl's `video` extra; run `pip install av`")
        if isinstance(content, bytes):
            return Recording(content, hashlib.sha256(content).digest())
        stamp = tuple(size_and_time(content.stat()))
        return Recording(Path(os.path.realpath(content)), bytes.fromhex(file_digest(content)), stamp)

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[Any]:
        """Open the file as a PyAV container. Call this only in a worker process, since FFmpeg can crash or hang."""
        import av

        # Metadata in a legacy encoding must not make opening fail. PyAV 19 and later tolerate it, and lack the option.
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        try:
            if isinstance(self.content, Path) and tuple(size_and_time(self.content.stat())) != self.stamp:
                raise QvlError(f"{name} has changed since it was opened; give it again")
            with (
                io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb") as file,
                av.open(file, "r", container_options=_ONLY_SELF_CONTAINED, **lenient) as container,
            ):
                yield container
        except (av.FFmpegError, OSError) as error:
            raise QvlError(
                f"cannot read {name} as video or sound: {error.strerror}; check it, and give a picture as an image"
            ) from None


def video_stream(container: Any) -> Any:
    """Return the container's first video stream, or None. Cover art does not count as video."""
    from av.stream import Disposition

    streams = container.streams.video
    return next((stream for stream in streams if not stream.disposition & Disposition.attached_pic), None)


def has_video(name: str, recording: Recording) -> bool:
    with recording.opened(name) as container:
        return video_stream(container) is not None
