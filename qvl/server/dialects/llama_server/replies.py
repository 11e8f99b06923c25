"""The responses of llama-server's `/completion` and `/props`."""

from typing import Any

from qvl import __version__
from qvl.engine.info import ModelInfo
from qvl.inputs.messages import MEDIA_MARKER
from qvl.options.settings import Settings
from qvl.outputs.events import TokenDelta
from qvl.outputs.result import Result
from qvl.server.dialects.fields import Json
from qvl.server.dialects.openai.replies import timings_of
from qvl.server.dialects.reply import Prepared, Reply, logprob_entries
from qvl.text.tokenizer import Tokenizer

_SHOWN_SETTINGS = """seed temperature top_k top_p min_p repeat_last_n repeat_penalty presence_penalty frequency_penalty
    stop max_tokens ignore_eos""".split()  # noqa: SIM905


def _settings(settings: Settings) -> Json:
    return {name: getattr(settings, name) for name in _SHOWN_SETTINGS} | {"n_predict": settings.max_tokens}


def props(info: ModelInfo, name: str, defaults: Settings, tokenizer: Tokenizer) -> Json:
    """Return the body of `/props`. As in errors, the model's file has only its name."""
    bos, eos = ("" if token is None else tokenizer.tokens[token] for token in (tokenizer.bos, tokenizer.eos))
    media = info.facts.media
    return {
        "default_generation_settings": {"params": _settings(defaults), "n_ctx": info.context_size},
        "total_slots": info.parallel,
        "model_alias": name,
        "model_path": info.files.model[0].name,
        "modalities": {"vision": "image" in media, "video": "video" in media, "audio": "audio" in media},
        "media_marker": MEDIA_MARKER,
        "chat_template": info.facts.chat_template,
        "bos_token": bos,
        "eos_token": eos,
        "build_info": f"qvl {__version__}",
        "is_sleeping": False,
    }


class NativeReply(Reply):
    """The response of `/completion`: an object, or a list of them if there are several answers."""

    def __init__(self, prepared: Prepared, tokenizer: Tokenizer, returns_tokens: bool) -> None:
        super().__init__(prepared)
        self._tokenizer = tokenizer
        self._returns_tokens = returns_tokens

    def _delta_chunks(self, index: int, delta: TokenDelta) -> list[Json]:
        scores = {"completion_probabilities": logprob_entries(delta.logprobs, with_ids=True)} if delta.logprobs else {}
        return [{"index": index, "content": delta.text, "tokens": [*delta.tokens], "stop": False} | scores]

    def empty_chunk(self, index: int) -> Json:
        return self._delta_chunks(index, TokenDelta("", []))[0]

    def _final(self, index: int, result: Result) -> Json:
        request = self.requests[index]
        word = request.generation.stop_string
        ending = "limit" if result.finish_reason != "stop" else "word" if word else "eos"
        keys = request.prompt.token_keys
        return self._warnings() | {
            "index": index,
            "content": "",
            "tokens": [],
            "stop": True,
            "model": self._prepared.model,
            "prompt": self._tokenizer.decode(keys[keys >= 0].tolist()),
            "generation_settings": _settings(request.generation.settings),
            "stop_type": ending,
            "stopping_word": word or "",
            "truncated": False,
            "tokens_predicted": result.usage.completion_tokens + (ending == "eos"),  # with the end token
            "tokens_evaluated": result.usage.prompt_tokens,
            "tokens_cached": result.usage.cached_tokens,
            "timings": timings_of(result),
        }

    def _closing_chunks(self, index: int, result: Result) -> list[Json]:
        return [self._final(index, result)]

    def whole(self) -> Any:
        answers = []
        for index, result in sorted(self.results.items()):
            scores = {"completion_probabilities": logprob_entries(result.logprobs, True)} if result.logprobs else {}
            tokens = result.tokens if self._returns_tokens else []
            answers.append(self._final(index, result) | {"content": result.text, "tokens": tokens} | scores)
        return answers if len(answers) > 1 else answers[0]
