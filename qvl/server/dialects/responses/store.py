"""The finished responses that `previous_response_id` can go on from. They are kept in memory only."""

import contextlib
import json
import threading
from typing import NamedTuple

from cachetools import Cache, LRUCache

from qvl.server.dialects.reply import Json
from qvl.server.errors import ApiError

MAX_RESPONSES = 1000


class Stored(NamedTuple):
    """A response, and its conversation up to its end."""

    response: Json
    history: list[Json]  # messages in the chat form
    size: int  # of both, in bytes. Responses share their earlier messages, so all together take less than their sum.


class ResponseStore:
    """Keeps responses within a number and a size, and drops the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        least = max_bytes / MAX_RESPONSES  # counting each as at least this limits their number too
        self._stored: LRUCache[str, Stored] = LRUCache(max_bytes, lambda each: max(each.size, least))
        self._lock = threading.Lock()

    def put(self, response: Json, history: list[Json], history_size: int) -> None:
        with self._lock, contextlib.suppress(ValueError):  # it is larger than the whole store
            self._stored[response["id"]] = Stored(response, history, history_size + len(json.dumps(response)))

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

    def item(self, id: object) -> Json:
        """Return an item of a stored response's output."""
        with self._lock:
            stored = (Cache.__getitem__(self._stored, each) for each in self._stored)  # this counts as no use
            items = (item for each in stored for item in each.response["output"])
            if found := next((item for item in items if item["id"] == id), None):
                return found
        raise ApiError(f"no item {id!s:.100} is stored: only the latest are kept; send it whole", 404, param="input")
