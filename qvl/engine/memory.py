"""Estimates the memory that a request needs, and evicts cache entries to free it before it is allocated."""

from qvl.engine.caches import PrefixCache, VisionCache
from qvl.errors import QvlError
from qvl.models.decoder import Decoder
from qvl.models.vision.projector import Projector
from qvl.system.machine import available_memory
from qvl.system.progress import readable_size

PREFILL_TOKENS = 1024  # the most in one chunk of prefill, which is enough to hide the unpacking of weights
IMAGE_DECODE_BYTES_PER_PIXEL = 8  # to decode a picture's file: the image, and a rotated or converted copy
SPARE_BYTES = 256 << 20  # what the caches leave free, beyond the room for the weights


class NoMemory(QvlError):
    """A prompt cannot fit in memory, even with every cache evicted."""


def working_bytes(decoder: Decoder, projector: Projector | None, tokens: int, view_tokens: int) -> int:
    """Return the scratch memory for prefilling `tokens` tokens, where the largest view has `view_tokens`."""
    encoding = (
        projector.tower.working_bytes(view_tokens * projector.patches_per_token) if projector and view_tokens else 0
    )
    return max(encoding, decoder.working_bytes(min(tokens, PREFILL_TOKENS)))


class MemoryManager:
    """Watches the machine's free memory, and evicts from the two caches whenever a request needs more."""

    def __init__(self, model_name: str, weight_bytes: int, prefixes: PrefixCache, views: VisionCache) -> None:
        self._model_name = model_name
        self._weight_bytes = weight_bytes
        self.prefixes = prefixes
        self.views = views

    @property
    def obtainable(self) -> int:
        """The bytes that would be free with both caches evicted."""
        return available_memory() + self.prefixes.bytes + self.views.bytes

    def can_spare(self, needed: int) -> bool:
        """Return whether optional work can have these bytes without evicting a cache or paging out the weights."""
        return available_memory() >= needed + self._weight_bytes

    def free(self, needed: int, leaving: int = 0) -> bool:
        """Evict cache entries until `needed` bytes are free, and return whether they are.

        Each cache keeps its newest `leaving` entries. Views go last, since they cost far more to recompute per byte.
        """
        while available_memory() < needed:
            if not (self.prefixes.evict_lru(leaving) or self.views.evict_lru(leaving)):
                return False
        return True

    def trim(self) -> None:
        """Evict entries until the weights fit in memory again. Call this after a cache has grown.

        The system counts mapped weights as free memory, so the caches could page them out. The newest entries stay, or
        a chat would prefill its whole history at each turn.
        """
        self.free(self._weight_bytes + SPARE_BYTES, leaving=1)

    def refusal(self, needed: int, tokens: int) -> NoMemory:
        return NoMemory(
            f"{self._model_name} needs {readable_size(needed)} of memory for this prompt of {tokens} tokens, and "
            f"{readable_size(self.obtainable)} is free; shorten the prompt, lower --image-max-tokens, or close other "
            "programs"
        )
