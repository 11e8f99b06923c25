"""The bound on what a server holds at once: so many answers, running or waiting, and so many bytes of their input."""

import threading

from qvl.server.errors import ApiError


class Queue:
    def __init__(self, max_answers: int, max_bytes: int) -> None:
        self.max_answers = max_answers
        self._max_bytes = max_bytes
        self.answers = self.bytes = 0
        self._lock = threading.Lock()

    def take(self, ticket: "Ticket", answers: int, size: int) -> None:
        if ticket.answers + answers > self.max_answers:
            raise ApiError(f"this server holds at most {self.max_answers} answers; lower n, or raise --max-queue")
        with self._lock:
            if not ticket.valid or self.answers + answers > self.max_answers or self.bytes + size > self._max_bytes:
                raise ApiError("the server's queue is full; try again later, or raise --max-queue", 429, "queue_full")
            for holder in (self, ticket):
                holder.answers += answers
                holder.bytes += size

    def release(self, ticket: "Ticket") -> None:
        with self._lock:
            self.answers = self.answers - ticket.answers
            self.bytes = self.bytes - ticket.bytes
            ticket.valid = False


class Ticket:
    """One request's share. A thread that works for it may outlive it, and then can take no more."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.valid = True
        self.answers = self.bytes = 0

    def __enter__(self) -> "Ticket":
        self.take(answers=1)
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.release(self)

    def take(self, answers: int = 0, size: int = 0) -> None:
        self._queue.take(self, answers, size)
