"""The parsers of what readers write. Each takes an answer, and the size in pixels at which the page was read.

An answer that is not in the expected format, as after a prompt of the user's own, is taken as Markdown.
"""
