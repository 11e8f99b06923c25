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
    def system_messages(self) -> list[dict[str, Any]]:
        """The messages before the question: the system message, if there is one."""
        return [{"role": "system", "content": self.system}] if self.system else []

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that give this prompt to `Model.generate` and similar methods."""
        begun = [{"role": "assistant", "content": self.prefill}] if self.prefill else []
        messages = [*self.system_messages, {"role": "user", "content": self.question}, *begun]
        return {"prompt": self.question if self.raw else messages, "raw": self.raw, "parse_special": self.parse_special}
