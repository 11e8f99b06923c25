"""The events that the engine sends about a request. They know no wire format."""

from typing import NamedTuple, TypeAlias

import numpy as np

from qvl.outputs.result import Result, TokenLogprob
from qvl.outputs.tool_calls import CallDelta, ToolCall


class TokenDelta(NamedTuple):
    """What one token added to an answer. Any of the fields may be empty."""

    text: str
    logprobs: list[TokenLogprob]
    reasoning: str = ""
    tokens: tuple[int, ...] = ()  # the token, unless it ends the answer


class LogitRows(NamedTuple):
    """The next rows of logits of a scoring request."""

    logits: np.ndarray  # float32 [rows, vocabulary]


class Finished(NamedTuple):
    """The last event of an answer that ended without an error."""

    result: Result


class Failed(NamedTuple):
    """The last event of a request that failed."""

    error: BaseException


Event: TypeAlias = TokenDelta | CallDelta | ToolCall | LogitRows | Finished | Failed
