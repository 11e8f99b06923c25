"""Translates the body of llama-server's `/completion` into OpenAI's form, and answers `/tokenize`."""

from typing import Any

from qvl.server.dialects.reply import Json
from qvl.server.dialects.translation import listed, refusal
from qvl.text.markup import encode_markup, quote
from qvl.text.tokenizer import Tokenizer


def tokens_of(
    content: Any, tokenizer: Tokenizer, place: str, add_special: bool, parse_special: bool = True
) -> list[int]:
    """Tokenize a string, or a list that mixes strings and token ids. Only one that starts with text gets a BOS."""
    tokens: list[int] = []
    for at, each in listed([content] if isinstance(content, str) else content, place):
        if isinstance(each, str):
            tokens += tokenizer.bos_tokens if add_special and not tokens else []
            tokens += encode_markup(quote(each, tokenizer, parse_special), tokenizer)
        elif type(each) is int and 0 <= each < len(tokenizer):
            tokens.append(each)
        else:
            raise refusal(at, f"give a string, or a token id below {len(tokenizer)}")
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
    for at, pair in listed(given, "logit_bias"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise refusal(at, "give a pair of a token and its bias")
        for token in tokens_of(pair[:1], tokenizer, at, add_special=False):
            biases[token] = float("-inf") if pair[1] is False else pair[1]
    return biases


def as_completion(given: Json, tokenizer: Tokenizer) -> tuple[Json, list[Any]]:
    """Return the body in OpenAI's form, and its prompt's media as base64."""
    prompt = given.get("prompt")
    media = []
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], dict):
        [prompt] = prompt
    if isinstance(prompt, dict):
        media = [each for _, each in listed(prompt.get("multimodal_data"), "prompt.multimodal_data")]
        prompt = prompt.get("prompt_string")
    elif isinstance(prompt, list) and {*map(type, prompt)} == {int, str}:
        prompt = tokens_of(prompt, tokenizer, "prompt", add_special=True)
    elif isinstance(prompt, list) and list in map(type, prompt):
        prompt = [tokens_of(each, tokenizer, at, add_special=True) for at, each in listed(prompt, "prompt")]
    return given | {
        "prompt": prompt,
        "logprobs": given.get("n_probs") or None,
        "n_probs": None,
        "return_tokens": None,
    }, media
