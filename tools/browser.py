"""Opens the chat page in headless Chromium. As a script, it takes the manual's screenshot:

python -m tools.browser docs/images/chat.png
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from tools.client import serving


@contextlib.contextmanager
def chat_page(url: str, **options: Any) -> Iterator[Any]:
    """Yield a Playwright page that has `url` open. `options` go to `new_page`."""
    from playwright.sync_api import sync_playwright

    program = shutil.which(os.environ.get("QVL_CHROMIUM", "chromium"))
    assert program, "chromium is not on PATH: see docs/testing.md"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        page = browser.new_page(**{"viewport": {"width": 860, "height": 640}} | options)
        page.set_default_timeout(300_000)
        page.goto(url)
        yield page


if __name__ == "__main__":
    with (
        serving("-hf", "HuggingFaceTB/SmolVLM-256M-Instruct", "--temp", 0) as (server, _),
        chat_page(server.url) as page,
    ):
        page.set_input_files("#files", "docs/images/invoice.png")
        page.wait_for_selector("#attached img")
        for number, question in enumerate(["What is the invoice number?", "What is the total?"]):
            page.fill("#text", question)
            page.press("#text", "Enter")
            page.locator(".note", has_text="answer").nth(number).wait_for()
        page.screenshot(path=sys.argv[1])
