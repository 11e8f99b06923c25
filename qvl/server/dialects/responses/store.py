"""The finished responses that `previous_response_id` can go on from. They are kept in memory only."""

import contextlib
import json
import threading
from typing import NamedTuple

from cachetools import Cache, LRUCache

from qvl.inputs.conversation import Turn
from qvl.server.dialects.fields import Json, length_of
from qvl.server.errors import ApiError

MAX_RESPONSES = 1000


class History(NamedTuple):
    """A conversation without its instructions, and with its media as links."""

    turns: list[Turn]
    bytes: int  # of its bodies. Responses share their earlier turns, so all together take less than their sum.
    characters: int  # of its text


class Stored(NamedTuple):
    """A response, and its conversation up to its end."""

    response: Json
    history: History


class ResponseStore:
    """Keeps responses within a number and a size, and drops the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        least = max_bytes / MAX_RESPONSES  # counting each as at least this limits their number too
        self._stored: LRUCache[str, Stored] = LRUCache(max_bytes, lambda each: max(each.history.bytes, least))
        self._lock = threading.Lock()

    def put(self, response: Json, before: History, answer: Turn) -> None:
        characters = before.characters + length_of([answer.reasoning, *answer.parts, *map(list, answer.calls)])
        history = History([*before.turns, answer], before.bytes + len(json.dumps(response)), characters)
        with self._lock, contextlib.suppress(ValueError):  # it is larger than the whole store
            self._stored[response["id"]] = Stored(response, history)

    def get(self, id: object, remove: bool = False) -> Stored:
        with self._lock:
            if not isinstance(id, str) or id not in self._stored:
                raise ApiError(
                    f"no response {id!s:.100} is stored: only the latest are kept, until the server stops; send the "
                    "whole conversation as input",
                    404,
                    "previous_response_not_found",
                    "previous_response_id",
                )
            return self._stored.pop(id) if remove else self._stored[id]

    def items(self) -> dict[str, Json]:
        """Return the items in the outputs of all stored responses, by their ids."""
        with self._lock:
            stored = (Cache.__getitem__(self._stored, each) for each in self._stored)  # this counts as no use
            return {item["id"]: item for each in stored for item in each.response["output"]}
