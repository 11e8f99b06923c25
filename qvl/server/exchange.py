"""The life of one completion request, from reading its body to sending the last byte of its response."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeAlias

import anyio
from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from qvl.engine.asynchronous import AsyncAnswers
from qvl.outputs.events import Finished
from qvl.server.dialects.fields import Body, Json, parsed_json
from qvl.server.dialects.reply import Reply
from qvl.server.errors import ApiError, json_response
from qvl.server.policy import BODY_SECONDS, CHARACTERS_PER_TOKEN, IDLE_SECONDS, MIN_TEXT_LIMIT
from qvl.server.queue import Queue, Ticket
from qvl.server.service import Service

log = logging.getLogger("qvl")

KEEP_ALIVE_SECONDS = 5  # a stream that has sent nothing for this long gets a sign of life
PROGRESS_SECONDS = 0.5  # between reports of how much of a prompt has been read, for a client that asks
# A stream's headers wait this long for the first token, so that an early failure can still get its own HTTP status.
FIRST_TOKEN_SECONDS = 1
CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that went away; only the metrics see it
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

# Turns a body into a `Reply`, which holds the engine's requests. It runs on a worker thread.
Prepare: TypeAlias = Callable[[Body, Ticket], Reply]


class _ClientGone(Exception):
    """The client has disconnected, or has stopped reading the response."""


class Exchange(Response):
    """An ASGI response that reads the body, submits the engine's requests, and sends their answers.

    The answers go out as one JSON object or as a stream. If the client disconnects at any stage, the work is
    cancelled.
    """

    def __init__(self, service: Service, prepare: Prepare, queue: Queue) -> None:
        super().__init__()
        self._service = service
        self._prepare = prepare
        self._queue = queue
        self._status = CLIENT_CLOSED_REQUEST
        self._streamed: Reply | None = None  # once its headers are sent
        self._began = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        try:
            with Ticket(self._queue) as ticket:
                data = await self._read_body(ticket)
                async with anyio.create_task_group() as group:
                    group.start_soon(self._cancel_on_disconnect, group.cancel_scope)
                    with contextlib.suppress(_ClientGone):
                        await self._answer(data, ticket)
                    group.cancel_scope.cancel()
        except ApiError as error:
            await self._send_error(error)
        except asyncio.CancelledError:  # a second Ctrl-C stops the server without waiting for answers
            await self._send_error(ApiError("the server was stopped; ask again when it is back", 503))
        except _ClientGone:
            pass
        finally:
            self._service.metrics.requests.labels(scope["path"], self._status).inc()

    async def _read_body(self, ticket: Ticket) -> bytearray:
        """Receive the body within the limits on size and time, and charge its bytes to `ticket`."""
        policy = self._service.policy
        data = bytearray()
        more = True
        too_large = ApiError(
            f"the body is above {policy.max_body} MiB; send less, or raise --max-body", 413, "too_large"
        )
        if int(Headers(scope=self._scope).get("content-length", 0)) > policy.body_bytes:
            raise too_large
        deadline = anyio.current_time() + BODY_SECONDS
        while more:
            with anyio.CancelScope(deadline=deadline) as waiting:
                message = await self._receive()
            if waiting.cancelled_caught:
                raise ApiError(f"the body did not come within {BODY_SECONDS} seconds; send it again", 408)
            if message["type"] == "http.disconnect":
                raise _ClientGone
            data += message.get("body", b"")
            more = message.get("more_body", False)
            if len(data) > policy.body_bytes:
                raise too_large
            ticket.take(size=len(data) - ticket.bytes)
        return data

    async def _cancel_on_disconnect(self, work: anyio.CancelScope) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        work.cancel()

    def _reply_to(self, data: bytearray, ticket: Ticket) -> Reply:
        context = self._service.engine.info.context_size
        body = Body(parsed_json(data), max(MIN_TEXT_LIMIT, CHARACTERS_PER_TOKEN * context))
        try:
            return self._prepare(body, ticket)
        finally:
            body.release()

    async def _answer(self, data: bytearray, ticket: Ticket) -> None:
        """Parse the body, run its requests, and send the result or the error. Cancel what still runs at the end."""
        try:
            await self._service.until_ready()
            reply = await self._service.on_thread(lambda: self._reply_to(data, ticket))
            answers = AsyncAnswers(self._service.engine, reply.streams)
            try:
                await answers.submit(reply.requests)
                await (self._stream if reply.streams else self._send_whole)(reply, answers)
            finally:
                answers.cancel()
        except _ClientGone:
            raise
        except RecursionError:
            await self._send_error(ApiError("the body is nested too deeply; flatten it"))
        except Exception as error:
            await self._send_error(ApiError.of(error))

    async def _next_chunks(self, reply: Reply, answers: AsyncAnswers, timeout: float | None) -> list[Json]:
        """Add events to the reply until one has chunks, and return those. After `timeout` there are none."""
        with anyio.move_on_after(timeout):
            async for index, event in answers:
                if isinstance(event, Finished):
                    self._service.metrics.record(event.result, reply.requests[index].first_token_time - self._began)
                if chunks := reply.add(index, event):
                    return chunks
        return []

    async def _send_whole(self, reply: Reply, answers: AsyncAnswers) -> None:
        while not reply.is_complete:
            await self._next_chunks(reply, answers, None)
        response = await self._service.on_thread(lambda: json_response(reply.whole()))
        self._record_success(reply)
        await response(self._scope, self._receive, self._send)

    async def _stream(self, reply: Reply, answers: AsyncAnswers) -> None:
        """Send the answers as chunks, with a sign of life whenever there has long been none."""
        chunks = await self._next_chunks(reply, answers, FIRST_TOKEN_SECONDS)
        headers = [(b"content-type", reply.content_type.encode()), *_STREAM_HEADERS]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streamed = reply
        chunks = [*reply.opening_chunks(), *(chunks or reply.signs_of_life())]
        while True:
            await self._send_text("".join(map(reply.encoded, chunks)))
            if reply.is_complete:
                break
            timeout = PROGRESS_SECONDS if reply.reports_progress else KEEP_ALIVE_SECONDS
            chunks = await self._next_chunks(reply, answers, timeout) or reply.signs_of_life()
        self._record_success(reply)
        await self._send_text(reply.ending, last=True)

    async def _send_text(self, text: str, last: bool = False) -> None:
        """Send a part of the stream. A client that reads nothing for `IDLE_SECONDS` counts as disconnected."""
        with anyio.move_on_after(IDLE_SECONDS) as waiting:
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
        if waiting.cancelled_caught:
            raise _ClientGone

    def _record_success(self, reply: Reply) -> None:
        """Record status 200 for the metrics, and log the token counts."""
        self._status = 200
        if usages := [reply.results[index].usage for index in sorted(reply.results)]:
            counts = usages[0].prompt_tokens, usages[0].cached_tokens, sum(each.completion_tokens for each in usages)
            log.info("prompt %d tokens (%d cached), answer %d, in %.1f s", *counts, time.monotonic() - self._began)

    async def _send_error(self, error: ApiError) -> None:
        """Log an error and send it to the client.

        In a stream it must be an event, because clients take a stream that merely ends for a finished answer.
        """
        self._status = error.status
        log.log(logging.ERROR if error.status >= 500 else logging.INFO, "status %d: %s", error.status, error)
        error = self._service.without_paths(error)
        path = self._scope["path"]
        if reply := self._streamed:
            with contextlib.suppress(_ClientGone):
                await self._send_text("".join(map(reply.encoded, reply.error_chunks(error.body(path)))), last=True)
        else:
            await error.response(path)(self._scope, self._receive, self._send)
