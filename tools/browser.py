"""Opens the chat page in headless Chromium or Firefox. As a script, it takes the manual's screenshot:

python -m tools.browser docs/images/chat.png
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from tools.client import serving


def _program(*names: str) -> str:
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"{names[0]} is not on PATH: see docs/testing.md"
    return found


def open_browser(name: str) -> Any:
    """Return Selenium's driver for "chromium" or "firefox". Its `with` block closes the browser."""
    from selenium import webdriver

    options: Any
    if name == "firefox":
        options, start = webdriver.FirefoxOptions(), webdriver.Firefox
        options.binary_location = _program("firefox-esr", "firefox")
        service: Any = webdriver.FirefoxService(_program("geckodriver"))
    else:
        options, start = webdriver.ChromeOptions(), webdriver.Chrome
        options.binary_location = _program(os.environ.get("QVL_CHROMIUM", "chromium"))
        options.add_argument("--no-sandbox")  # it does not start as root otherwise, as in a container
        options.add_argument("--disable-dev-shm-usage")
        service = webdriver.ChromeService(_program("chromedriver"))
    options.add_argument("--headless")
    options.enable_bidi = True
    options.unhandled_prompt_behavior = "ignore"
    return start(options=options, service=service)


class ChatPage:
    """The chat page in a browser's current tab, as a user handles it. Its methods take CSS selectors."""

    def __init__(self, driver: Any, url: str, width: int = 860, height: int = 640) -> None:
        self.driver = driver
        self.run = driver.execute_script
        viewport = {"width": width, "height": height}
        driver.browsing_context.set_viewport(context=driver.current_window_handle, viewport=viewport)
        driver.get(url)
        self.wait_until_open()

    def wait(self, condition: Any, seconds: float = 120) -> Any:
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.driver, seconds, 0.03).until(lambda _: condition())

    def wait_until_open(self) -> None:
        self.wait(lambda: self.texts("#model, #key-error, #errors") and self.all("#composer:not([inert])"))

    def reload(self) -> None:
        self.driver.refresh()
        self.wait_until_open()

    def all(self, selector: str) -> list[Any]:
        return self.driver.find_elements("css selector", selector)

    def last(self, selector: str) -> Any:
        return self.wait(lambda: self.all(selector))[-1]

    def texts(self, selector: str) -> list[str]:
        """Return the text of each element that is shown and has any."""
        script = "return [...document.querySelectorAll(arguments[0])].filter((each) => each.checkVisibility())"
        return [*filter(None, self.run(script + ".map((each) => each.innerText)", selector))]

    def attach(self, *paths: Path) -> None:
        self.last("#files").send_keys("\n".join(str(each.absolute()) for each in paths))
        self.wait(lambda: not self.all("#checking > *"))

    def say(self, text: str) -> None:
        self.last("#text").send_keys(text + "\ue007")  # WebDriver's Enter

    def answered(self, turns: int = 1) -> str:
        """Wait until the chat has this many turns and none is running. Return the state of the last answer."""
        self.wait(lambda: len(self.all(".answer")) == turns and not self.all("#chat[aria-busy=true]"))
        return self.last(".answer").get_attribute("data-state")


if __name__ == "__main__":
    with (
        serving("-hf", "HuggingFaceTB/SmolVLM-256M-Instruct", "--temp", 0) as (server, _),
        open_browser("chromium") as browser,
    ):
        page = ChatPage(browser, server.url, height=800)
        page.attach(Path("docs/images/invoice.png"))
        for turns, question in enumerate(["What is the invoice number?", "What is the total?"], 1):
            page.say(question)
            page.answered(turns)
        browser.save_screenshot(sys.argv[1])
