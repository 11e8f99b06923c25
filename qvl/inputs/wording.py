"""The text of a single-turn prompt: a question, its system prompt and the start of its answer."""

from typing import Any, NamedTuple


class Wording(NamedTuple):
    """One question, with the options that turn it into a prompt."""

    question: str | None
    system: str | None = None
    prefill: str | None = None  # the start of the answer, which the model continues
    raw: bool = False  # use the question as it is, with no chat template
    parse_special: bool = False  # let control-token text become control tokens

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that give this prompt to `Engine.conversation` and `Engine.prepare_one`."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        begun = [{"role": "assistant", "content": self.prefill}] if self.prefill else []
        messages = [*system, {"role": "user", "content": self.question}, *begun]
        return {"prompt": self.question if self.raw else messages, "raw": self.raw, "parse_special": self.parse_special}
