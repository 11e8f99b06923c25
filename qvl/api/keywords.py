"""The keywords that the library's generating methods share, for type checkers and editors."""

from collections.abc import Sequence

from qvl.inputs.functions import Tool
from qvl.options.schemas import Parsed
from qvl.options.settings import Options


class Keywords(Options[Parsed], total=False):
    """The generation settings, and the other keywords of `Engine.prepare_one`."""

    tools: Sequence[Tool] | None
    tool_choice: str | None
    image_min_tokens: int | None
    image_max_tokens: int | None
    timeout: float | None


CALL_KEYWORDS = Keywords.__annotations__.keys() - Options.__annotations__.keys()
