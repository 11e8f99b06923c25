"""Reads the bodies of `/api/chat` and `/api/generate`, as far as they differ from OpenAI's."""

import re

from qvl.inputs.conversation import Conversation, Part, Turn
from qvl.server.dialects.fields import Body, refusal
from qvl.server.dialects.turns import listed_images

_PICTURE = re.compile(r"\[img-(\d{1,9})\]")  # a picture's place in a raw prompt


def lift_options(body: Body) -> None:
    """Move the keys of `options` to the top, where the other dialects have them."""
    options = body.object("options")
    body.unread |= options.unread
    options.unread = {}
    messages = body.unread.get("messages")
    if isinstance(messages, list) and messages[:1] == [{"role": "system", "content": body.unread.get("system")}]:
        body.skip("system")  # Open WebUI sends it in both places


def read_generate(body: Body) -> Conversation:
    """In a raw prompt, the pictures go at `[img-0]` and so on, or else first."""
    prompt, images = body.text("prompt", ""), listed_images(body)
    if not body.take("raw", bool):
        system = body.text("system", "")
        return Conversation([*([Turn("system", [system])] if system else []), Turn("user", [*images, prompt])])
    body.skip("system", "template")  # Ollama uses neither for a raw prompt
    for number in range(len(images)):  # llama.cpp's marker will do too
        prompt = prompt.replace("<__media__>", f"[img-{number}]", 1)
    pieces = _PICTURE.split(prompt) if images else [prompt]
    if (numbers := {*map(int, pieces[1::2])}) and numbers != {*range(len(images))}:
        raise refusal("prompt", f"name each of the {len(images)} images, from [img-0] on, or none")
    parts: list[Part] = [images[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)]
    return Conversation([Turn("user", parts if numbers else [*images, prompt])], raw=True)
