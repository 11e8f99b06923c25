"""The token budget of pictures and videos, and how a call's, a user's and a model's limits combine."""

from typing import NamedTuple

from qvl.errors import QvlError


class TokenBudget(NamedTuple):
    """Limits on the tokens of pictures and videos. None leaves the choice to the projector."""

    min_tokens: int | None = None  # this and `max_tokens` are for one picture, or one pair of frames
    max_tokens: int | None = None
    video: int | None = None  # the most tokens for a whole video
    fps: float | None = None  # the frames to sample from each second of video

    @property
    def is_set(self) -> bool:
        """Whether it limits a picture's tokens."""
        return bool(self.min_tokens or self.max_tokens)

    def over(self, default: "TokenBudget") -> "TokenBudget":
        """Return these limits, and the default's where these have none. Raise `QvlError` if these contradict.

        A default is moved as far as needed: a maximum of 100 lowers a default minimum of 256 to 100.
        """
        low, high = self.min_tokens, self.max_tokens
        if low and high and low > high:
            raise QvlError(f"image_min_tokens ({low}) is above image_max_tokens ({high}); change one of them")
        low = low or (default.min_tokens and min(default.min_tokens, high or default.min_tokens))
        high = high or (default.max_tokens and max(default.max_tokens, low or 0))
        return TokenBudget(low, high, self.video or default.video, self.fps or default.fps)
