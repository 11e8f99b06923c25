"""How much memory a prompt will take, and finding it before it is taken."""

from qvl.engine.caches import PrefixCache, VisionCache
from qvl.errors import QvlError
from qvl.models.decoder import Decoder
from qvl.models.vision.projector import Projector
from qvl.system.machine import available_memory
from qvl.system.progress import readable_size

PREFILL_TOKENS = 1024  # in one forward call: enough to hide the unpacking of weights
DECODING_BYTES_PER_PIXEL = 8  # of a picture's file: the image, and a turned or converted copy
SPARE_BYTES = 256 << 20  # that caches leave free, beyond the room for the weights


class NoMemory(QvlError):
    pass


def working_bytes(decoder: Decoder, projector: Projector | None, tokens: int, view_tokens: int) -> int:
    """The scratch of reading so many tokens, of which the largest view of a picture has `view_tokens`."""
    encoding = (
        projector.tower.working_bytes(view_tokens * projector.patches_per_token) if projector and view_tokens else 0
    )
    return max(encoding, decoder.working_bytes(min(tokens, PREFILL_TOKENS)))


class MemoryManager:
    """The machine's free memory, and the caches, which give way to any request."""

    def __init__(self, model_name: str, weight_bytes: int, prefixes: PrefixCache, views: VisionCache) -> None:
        self._model_name = model_name
        self._weight_bytes = weight_bytes
        self.prefixes = prefixes
        self.views = views

    @property
    def obtainable(self) -> int:
        return available_memory() + self.prefixes.bytes + self.views.bytes

    def can_spare(self, needed: int) -> bool:
        """For what is not needed: without dropping anything, or pushing the weights out."""
        return available_memory() >= needed + self._weight_bytes

    def free(self, needed: int, leaving: int = 0) -> bool:
        """Whether so many bytes are free, once enough is dropped. Views go last: they cost far more for their size."""
        while available_memory() < needed:
            if not (self.prefixes.evict_lru(leaving) or self.views.evict_lru(leaving)):
                return False
        return True

    def trim(self) -> None:
        """After a cache has grown. Mapped weights count as free memory, and must not be pushed out by what may never
        be used again. The newest entries stay, or a chat would read everything anew at each turn."""
        self.free(self._weight_bytes + SPARE_BYTES, leaving=1)

    def refusal(self, needed: int, tokens: int) -> NoMemory:
        return NoMemory(
            f"{self._model_name} needs {readable_size(needed)} of memory for this prompt of {tokens} tokens, and "
            f"{readable_size(self.obtainable)} is free; shorten the prompt, lower --image-max-tokens, or close other "
            "programs"
        )
