"""The chat page, in headless Chromium and Firefox."""
