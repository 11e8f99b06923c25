"""A single question, with what stands around it."""

from typing import Any, NamedTuple


class Wording(NamedTuple):
    question: str | None
    system: str | None = None
    prefill: str | None = None  # the start of the answer
    raw: bool = False
    parse_special: bool = False

    @property
    def opening(self) -> list[dict[str, Any]]:
        """The messages before the question."""
        return [{"role": "system", "content": self.system}] if self.system else []

    @property
    def arguments(self) -> dict[str, Any]:
        """For `Model.generate` and its like."""
        begun = [{"role": "assistant", "content": self.prefill}] if self.prefill else []
        messages = [*self.opening, {"role": "user", "content": self.question}, *begun]
        return {"prompt": self.question if self.raw else messages, "raw": self.raw, "parse_special": self.parse_special}
