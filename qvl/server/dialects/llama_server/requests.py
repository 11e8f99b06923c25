"""Reads the prompts of llama-server's `/completion`, and answers `/tokenize`."""

from typing import Any

from qvl.media.sources import Attachment
from qvl.server.dialects.fields import REQUIRED, Body, Json, refusal
from qvl.server.dialects.turns import listed_images
from qvl.text.markup import encode_markup, quote
from qvl.text.tokenizer import Tokenizer


def tokens_of(
    content: Any, tokenizer: Tokenizer, place: str, add_special: bool, parse_special: bool = True
) -> list[int]:
    """Tokenize a string, or a list that mixes strings and token ids. Only one that starts with text gets a BOS."""
    tokens: list[int] = []
    for number, each in enumerate(content if isinstance(content, list) else [content]):
        if isinstance(each, str):
            tokens += tokenizer.bos_tokens if add_special and not tokens else []
            tokens += encode_markup(quote(each, tokenizer, parse_special), tokenizer)
        elif type(each) is int and 0 <= each < len(tokenizer):
            tokens.append(each)
        else:
            raise refusal(f"{place}.{number}", f"give a string, or a token id below {len(tokenizer)}")
    return tokens


def with_piece(token: int, tokenizer: Tokenizer) -> Json:
    """Return a token with its text, or with its bytes if they are only part of a character."""
    piece = tokenizer.piece(token, show_special=True)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": [*piece]}


def logit_bias_of(given: Any, tokenizer: Tokenizer) -> Any:
    """Translate pairs of a token or a text, and its bias, which all of llama-server's routes take. False bans it."""
    if isinstance(given, dict):
        return {token: float("-inf") if bias is False else bias for token, bias in given.items()}
    if not isinstance(given, list):
        return given
    biases = {}
    for number, pair in enumerate(given):
        at = f"logit_bias.{number}"
        if not isinstance(pair, list) or len(pair) != 2:
            raise refusal(at, "give a pair of a token and its bias")
        for token in tokens_of(pair[:1], tokenizer, at, add_special=False):
            biases[token] = float("-inf") if pair[1] is False else pair[1]
    return biases


def read_prompts(body: Body, tokenizer: Tokenizer) -> tuple[list[str | list[int]], list[Attachment]]:
    """Return each prompt, as a text or as tokens, and the media of a prompt that has some."""
    match body.unread.get("prompt"):
        case dict(inner) | [dict(inner)]:
            body.unread["prompt"] = inner
            prompt = body.object("prompt")
            return [prompt.text("prompt_string")], listed_images(prompt, "multimodal_data")
    given = body.take("prompt", str | list, REQUIRED)
    is_several = isinstance(given, list) and given and (list in map(type, given) or int not in map(type, given))
    return [
        each if isinstance(each, str) else tokens_of(each, tokenizer, "prompt", add_special=True)
        for each in (given if is_several else [given])
    ], []
