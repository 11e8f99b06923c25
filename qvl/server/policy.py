"""The server's limits and permissions. This imports nothing heavy, so `qvl serve --help` can show the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

DEFAULT_MAX_TOKENS = 4096  # in an answer, if neither its request nor the policy sets a limit
MAX_CHOICES = 16  # answers to one request: `n` times the number of prompts
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
MAX_MESSAGES = 10_000
MAX_STOPS = 32
MAX_STOP_LENGTH = 256  # characters

# Text that the context could not hold is rejected before it is tokenized. The limit is `CHARACTERS_PER_TOKEN` for each
# token of the context, and at least `MIN_TEXT_LIMIT` characters.
CHARACTERS_PER_TOKEN = 8
MIN_TEXT_LIMIT = 100_000

MAX_JSON_VALUES = 500_000  # in one body, since each becomes a Python object
BODIES_HELD = 8  # the bodies and media of all requests together may take this many times `max_body`
PAGE_REQUESTS = 16  # at once, in which the chat page has Markdown rendered or a file checked
STORED_BODIES = 2  # the stored responses may take this many times `max_body`
MAX_ITEMS = 2048  # to embed or rerank in one request, as at OpenAI
IDLE_SECONDS = 60  # a client that reads nothing of its response for this long is dropped
HEADER_SECONDS = 30  # the time that a client has to send a request's headers
BODY_SECONDS = 120  # the time that a client has to send a request's body

# The limits on fetching one URL.
FETCH_SECONDS = 20
MAX_REDIRECTS = 5


@dataclass(frozen=True)
class Policy:
    """The permissions and limits that the flags of `qvl serve` set."""

    api_keys: Sequence[str] = ()  # a client must send one of these, if there are any
    hosts: Sequence[str] = ()  # names that are allowed in the Host header
    origins: Sequence[str] = ()  # other sites whose pages may call the server (CORS)
    fetch_hosts: Sequence[str] = ()  # hosts that media may be fetched from, each as name or name:port
    media_path: Path | None = None  # the folder that file URLs may point into
    serves_page: bool = True
    embeds: bool = False  # whether to give embeddings even from a model that was not trained for them
    reranks: bool = False  # the same, for reranking
    ignore_tools: bool = False  # whether to leave tools out of the prompt, unless a call is required
    max_body: int = 128  # MiB in one request, including the media that its URLs name
    max_pixels: int = 256_000_000  # in one picture; a phone's largest have 200 million
    max_images: int = 1024  # pictures, pages, videos and sounds in one request
    max_queue: int = 64  # answers that may wait, beyond those that run in parallel
    max_tokens: int | None = None  # in one answer, whatever the request asks for

    @property
    def body_bytes(self) -> int:
        """`max_body` in bytes."""
        return self.max_body << 20
