"""Admission control: limits on the answers that a server holds, running or waiting, and on their input's bytes."""

import threading

from qvl.server.errors import ApiError


class Queue:
    """Counts the answers and input bytes that all requests hold. Their order is left to the scheduler."""

    def __init__(self, max_answers: int, max_bytes: int) -> None:
        self.max_answers = max_answers
        self._max_bytes = max_bytes
        self.answers = self.bytes = 0
        self._lock = threading.Lock()

    def take(self, ticket: "Ticket", answers: int, size: int) -> None:
        """Add `answers` and `size` bytes to a ticket. Raise a 429 if the queue is full or the ticket is released."""
        if ticket.answers + answers > self.max_answers:
            raise ApiError(f"this server holds at most {self.max_answers} answers; lower n, or raise --max-queue")
        with self._lock:
            if not ticket.valid or self.answers + answers > self.max_answers or self.bytes + size > self._max_bytes:
                raise ApiError("the server's queue is full; try again later, or raise --max-queue", 429, "queue_full")
            for holder in (self, ticket):
                holder.answers += answers
                holder.bytes += size

    def release(self, ticket: "Ticket") -> None:
        """Free all that a ticket holds, and invalidate it."""
        with self._lock:
            self.answers -= ticket.answers
            self.bytes -= ticket.bytes
            ticket.valid = False


class Ticket:
    """One HTTP request's share of the queue, as a context manager that starts with one answer.

    A worker thread may outlive its request. The ticket is then no longer `valid`, and `take` fails.
    """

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
        """Reserve `answers` more answers and `size` more bytes, or raise `ApiError`."""
        self._queue.take(self, answers, size)

    def check(self) -> None:
        """Raise `ApiError` if the request is over, as when its client has disconnected."""
        self.take()
