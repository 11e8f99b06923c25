"""The finished responses that `previous_response_id` can go on from. They are kept in memory only."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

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
        self._max_bytes = max_bytes
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, response: Json, history: list[Json], history_size: int) -> None:
        with self._lock:
            self._stored[response["id"]] = Stored(response, history, history_size + len(json.dumps(response)))
            total = sum(each.size for each in self._stored.values())
            while len(self._stored) > MAX_RESPONSES or total > self._max_bytes:
                total -= self._stored.popitem(last=False)[1].size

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
            self._stored.move_to_end(id)
            return self._stored.pop(id) if remove else self._stored[id]

    def item(self, id: object) -> Json:
        """Return an item of a stored response's output."""
        with self._lock:
            items = (item for each in reversed(self._stored.values()) for item in each.response["output"])
            if found := next((item for item in items if item["id"] == id), None):
                return found
        raise ApiError(f"no item {id!s:.100} is stored: only the latest are kept; send it whole", 404, param="input")
