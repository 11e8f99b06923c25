"""Browsers, servers and models for the chat page."""

import contextlib
import threading

import pytest

import qvl
from qvl.engine.runner import ModelRunner
from qvl.server.preparing import Preparer
from tests.support.checkpoints import IDS
from tests.support.serving import script, server_in_thread
from tools.browser import ChatPage, open_browser

WATCH = """
window.faults = [];
for (const name of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(name, (event) => faults.push(String(event.message ?? event.reason ?? event.blockedURI)));
}
"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with open_browser(request.param) as driver:
        yield driver


@pytest.fixture
def visit(browser):
    """Opens the page of a model or a URL in a new tab. Each server has its own port, and so its own storage."""
    with contextlib.ExitStack() as stack:

        def page_of(served, width=860, **policy):
            url = served if isinstance(served, str) else stack.enter_context(server_in_thread(served, **policy)).url
            browser.switch_to.new_window("tab")
            page = ChatPage(browser, url, width)
            page.run(WATCH)
            return page

        yield page_of
        faults = browser.execute_script("return window.faults ?? []")
        for tab in browser.window_handles[1:]:
            browser.switch_to.window(tab)
            browser.close()
        browser.switch_to.window(browser.window_handles[0])
    assert not faults


@pytest.fixture
def begun(visit, model, monkeypatch):
    """A page whose chat has one turn."""
    script(monkeypatch, model, "Yes.")
    page = visit(model)
    page.say("One")
    page.answered()
    return page


@pytest.fixture
def asked(monkeypatch):
    """The messages of each request, as (role, the names of its files and its text)."""
    seen, prepared = [], Preparer.prepared

    def recording(preparer, body, ticket, conversations, **keywords):
        turns = conversations[0].turns
        seen.append([(t.role, *(p if isinstance(p, str) else p.source.filename for p in t.parts)) for t in turns])
        return prepared(preparer, body, ticket, conversations, **keywords)

    monkeypatch.setattr(Preparer, "prepared", recording)
    return seen


@pytest.fixture
def held(monkeypatch):
    """Holds each prefill after its picture is encoded, until this event is set."""
    released, embeddings = threading.Event(), ModelRunner._view_embeddings

    def holding(*arguments):
        rows = yield from embeddings(*arguments)
        while not released.wait(0.01):
            yield
        return rows

    monkeypatch.setattr(ModelRunner, "_view_embeddings", holding)
    yield released
    released.set()


@pytest.fixture
def endless(qwen2):
    model = qvl.load(qwen2.model, qwen2.mmproj, ctx_size=10**6)
    model._engine.defaults = model._engine.defaults.updated({"logit_bias": {IDS["b"]: 100}, "loop_guard": False})
    return model
