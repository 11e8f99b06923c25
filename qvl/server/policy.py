"""What a server allows. This imports nothing heavy, so that `qvl serve --help` can show the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_CHOICES = 16
MAX_ALTERNATIVES = 20
MAX_TOOLS = 128
MAX_MESSAGES = 10_000
MAX_STOPS = 32
LONGEST_STOP = 256
# more text than the context could hold is not even tokenized
CHARACTERS_PER_TOKEN = 8
MIN_TEXT_LIMIT = 100_000
MAX_JSON_VALUES = 500_000  # each becomes a Python object
BODIES_HELD = 8  # all requests' bodies and pictures together may be so many times the largest allowed
IDLE_SECONDS = 60  # for a client that reads nothing of its answer
BODY_SECONDS = 120
# for one picture
FETCH_SECONDS = 20
MAX_REDIRECTS = 5


@dataclass(frozen=True)
class Policy:
    api_key: str | None = None
    hosts: Sequence[str] = ()  # names by which the server may be addressed
    origins: Sequence[str] = ()  # other sites whose pages may call it
    fetch_hosts: Sequence[str] = ()  # each a name, or name:port
    media_path: Path | None = None
    ignore_tools: bool = False
    max_body: int = 64  # MiB
    max_pixels: int = 64_000_000
    max_images: int = 16
    max_queue: int = 64
    max_tokens: int = 4096

    @property
    def body_bytes(self) -> int:
        return self.max_body << 20
