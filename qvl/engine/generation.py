"""The generation loop. Everything that produces an answer consumes it."""

import logging
import time
from collections.abc import Generator
from typing import Literal

from qvl.engine.prompt import Prompt
from qvl.engine.result import Result, Timings, Usage
from qvl.engine.runner import Runner
from qvl.engine.sampler import Sampler
from qvl.engine.settings import Settings
from qvl.text.stream import TextStream
from qvl.text.tokenizer import Tokenizer

log = logging.getLogger("qvl")


def generate(
    runner: Runner, tokenizer: Tokenizer, prompt: Prompt, settings: Settings, sampler: Sampler, context_size: int
) -> Generator[str, None, Result]:
    room = context_size - len(prompt)
    limit = room if settings.max_tokens < 0 else min(room, settings.max_tokens)
    text, timings = TextStream(settings.stop), Timings()
    tokens: list[int] = []
    pieces: list[str] = []
    reason: Literal["stop", "length"] = "length"

    conversation = runner.take_conversation(prompt)
    cached = len(conversation.keys)
    try:
        logits = runner.prefill(conversation, prompt, timings)
        while reason == "length" and len(tokens) < limit:
            began = time.perf_counter()
            if tokens:
                if not runner.has_room(conversation):
                    log.warning("the answer ends here, after %d tokens: there is no memory for more", len(tokens))
                    break
                logits = runner.step(conversation, tokens[-1])
                timings.decode_steps += 1
            token = sampler.choose(logits)
            ends = token in tokenizer.end_tokens
            if not ends:
                tokens.append(token)
            pieces.append(
                text.add(tokenizer.piece(token, settings.show_special) if settings.show_special or not ends else b"")
            )
            if ends or text.stopped:
                reason = "stop"
            timings.decode += time.perf_counter() - began
            if pieces[-1]:
                yield pieces[-1]
    finally:
        runner.give_back(conversation)

    if rest := text.add(b"", last=True):
        pieces.append(rest)
        yield rest
    if reason == "length" and len(tokens) == room:
        log.warning("the answer was cut off: the context of %d tokens is full; raise --ctx-size", context_size)
    return Result("".join(pieces), tokens, reason, Usage(len(prompt), cached, len(tokens)), timings, prompt.pictures)


class Stream:
    """An answer's text, piece by piece. Nothing is computed ahead of the reader, so leaving early costs nothing."""

    def __init__(self, pieces: Generator[str, None, Result]) -> None:
        self._pieces = pieces
        self.result: Result | None = None  # set when the last piece has been read

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = self.result or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Stop early. Dropping the stream does the same."""
        self._pieces.close()
