"""Files of video and sound, as PyAV opens them."""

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

# FFmpeg also reads playlists and scripts, which name other files and hosts.
_ONLY_SELF_CONTAINED = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,apng,wav,aiff,caf,mp3,aac,flac,amr",
    "protocol_whitelist": "none",
}


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Recording:
    """A file stays on its disk, since it may be larger than memory."""

    content: Path | bytes
    digest: bytes
    stamp: tuple[int, int] | None = None

    @staticmethod
    def of(content: Path | bytes, name: str) -> "Recording":
        if not importlib.util.find_spec("av"):
            raise QvlError(f"{name} is video or sound, which needs qvl's `video` extra; run `pip install av`")
        if isinstance(content, bytes):
            return Recording(content, hashlib.sha256(content).digest())
        with content.open("rb") as file:
            stamp = _stamp(content)
            return Recording(Path(os.path.realpath(content)), hashlib.file_digest(file, "sha256").digest(), stamp)

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[Any]:
        """In a worker."""
        import av

        # A title in an old code page must not stop a file. From PyAV 19 on it never does, and the argument is gone.
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        try:
            if isinstance(self.content, Path) and _stamp(self.content) != self.stamp:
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


def picture_stream(container: Any) -> Any:
    """The video, or None. A song's cover is none."""
    from av.stream import Disposition

    return next((each for each in container.streams.video if not each.disposition & Disposition.attached_pic), None)


def has_video(name: str, recording: Recording) -> bool:
    with recording.opened(name) as container:
        return picture_stream(container) is not None
