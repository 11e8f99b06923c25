"""The events that the engine sends about a request. They know no wire format."""

from typing import NamedTuple

from qvl.outputs.result import TokenLogprob


class TokenDelta(NamedTuple):
    """What one token added. Any of them may be empty."""

    text: str
    logprobs: list[TokenLogprob]
    reasoning: str = ""
