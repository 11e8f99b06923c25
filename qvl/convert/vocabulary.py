"""Converts a checkpoint's tokenizer and chat template to GGUF metadata."""

import logging
from typing import Any

from qvl.convert.checkpoint import Checkpoint
from qvl.files.text import read_text
from qvl.text.bpe import PRE_TOKENIZERS, default_pre_tokenizer
from qvl.text.tokenizer import TokenType

log = logging.getLogger("qvl")

Vocabulary = dict[int, tuple[str, TokenType]]  # each token's text and type, by id


def vocabulary_metadata(checkpoint: Checkpoint, size: int, architecture: str) -> dict[str, Any]:
    """Return the `tokenizer.*` metadata keys. `size` is the number of embeddings; unused ids get padding tokens."""
    tokenizer_json = checkpoint.json("tokenizer.json")
    settings = checkpoint.json("tokenizer_config.json")
    is_spm = (checkpoint.folder / "tokenizer.model").exists() and tokenizer_json.get("model", {}).get(
        "byte_fallback", True
    )
    vocabulary, metadata = (
        _sentencepiece_vocabulary(checkpoint, size)
        if is_spm
        else _bpe_vocabulary(checkpoint, tokenizer_json, architecture)
    )

    added = {token: {"content": text} for text, token in checkpoint.json("added_tokens.json").items()}
    added |= {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in tokenizer_json.get("added_tokens", ())}
    for token, entry in added.items():
        text = entry["content"]
        if token not in vocabulary or vocabulary[token][1] != TokenType.UNKNOWN:
            is_control = entry.get("special") or (text.startswith("<|") and text.endswith("|>"))
            vocabulary[token] = text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    template = _chat_template(checkpoint, settings)
    _drop_tokens_without_embeddings(checkpoint, vocabulary, size, template or "")
    entries = [vocabulary.get(token) or (f"[PAD{token}]", TokenType.UNUSED) for token in range(size)]
    metadata |= {"tokens": [text for text, _ in entries], "token_type": [int(kind) for _, kind in entries]}

    ids = {text: token for token, (text, _) in vocabulary.items()}
    names = checkpoint.json("special_tokens_map.json") | settings
    if (appended := _appended_token(tokenizer_json)) in ids:  # GGUF can append only its EOS token
        names["eos_token"] = appended
        metadata["add_eos_token"] = True
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        stated: Any = names.get(f"{role}_token")
        found = ids.get(
            stated["content"] if isinstance(stated, dict) else stated, checkpoint.text_config.get(f"{role}_token_id")
        )
        if isinstance(found, int) and 0 <= found < size:
            metadata[f"{key}_token_id"] = found
    # Besides EOS, GGUF has keys for two more tokens that end generation.
    ends = checkpoint.json("generation_config.json").get("eos_token_id")
    other_ends = [
        end
        for end in (ends if isinstance(ends, list) else [ends])
        if end in vocabulary and end != metadata.get("eos_token_id")
    ]
    metadata |= dict(zip(("eot_token_id", "eom_token_id"), other_ends, strict=False))
    metadata["add_bos_token"] = bool(settings.get("add_bos_token", is_spm or metadata.get("pre") == "llama-bpe"))

    keys = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    if template:
        keys["tokenizer.chat_template"] = template
    return keys


def _appended_token(tokenizer_json: dict[str, Any]) -> str | None:
    """Return the token that the tokenizer puts after every text. An embedding model's vector is that token's state."""
    outer = tokenizer_json.get("post_processor") or {}
    templates = [each["single"] for each in outer.get("processors", [outer]) if each.get("single")]
    return templates[-1][-1].get("SpecialToken", {}).get("id") if templates else None


def _drop_tokens_without_embeddings(checkpoint: Checkpoint, vocabulary: Vocabulary, size: int, template: str) -> None:
    """Remove the tokens whose ids have no embedding, or raise `QvlError` if text or the chat template needs one.

    A processor may add a token that is never the model's input or output, as Granite-Docling's does.
    """
    dropped = {token: vocabulary.pop(token) for token in sorted(vocabulary) if token >= size}
    for text, kind in dropped.values():
        if kind == TokenType.NORMAL or text in template:
            raise checkpoint.error(
                f"its tokenizer has ids up to {max(dropped)} and it has {size} embeddings, so it cannot read {text!r}; "
                "resize them"
            )
    if dropped:
        log.info("left out, as added tokens without embeddings: %s", " ".join(text for text, _ in dropped.values()))


def _bpe_vocabulary(
    checkpoint: Checkpoint, tokenizer_json: dict[str, Any], architecture: str
) -> tuple[Vocabulary, dict[str, Any]]:
    """Return a byte-level BPE vocabulary and its metadata, from tokenizer.json or from vocab.json and merges.txt."""
    if tokenizer_json:
        if tokenizer_json["model"].get("type", "BPE") != "BPE":
            raise checkpoint.error(
                f"its tokenizer is {tokenizer_json['model']['type']}; qvl converts BPE and SentencePiece"
            )
        ids = tokenizer_json["model"]["vocab"]
        pre = _pre_tokenizer(checkpoint, tokenizer_json.get("pre_tokenizer") or {})
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer_json["model"]["merges"]]
    elif ids := checkpoint.json("vocab.json"):
        lines = read_text(checkpoint.folder / "merges.txt").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        pre = default_pre_tokenizer(architecture)
    else:
        raise checkpoint.error(
            "it has no tokenizer.json, vocab.json or tokenizer.model; copy the base model's beside it"
        )
    vocabulary = {token: (text, TokenType.NORMAL) for text, token in ids.items()}
    return vocabulary, {"model": "gpt2", "pre": pre, "merges": merges}


def _pre_tokenizer(checkpoint: Checkpoint, description: dict[str, Any]) -> str:
    """Return the GGUF name of the pre-tokenizer that tokenizer.json describes."""

    def comparable(steps: list[dict[str, Any]]) -> list[Any]:
        return [
            (step.get("type"), step.get("pattern"), step.get("use_regex", True), bool(step.get("add_prefix_space")))
            for step in steps
        ]

    for name, steps in PRE_TOKENIZERS.items():
        if comparable(steps) == comparable(description.get("pretokenizers", [description])):
            return name
    raise checkpoint.error(
        f"its tokenizer.json splits text in none of the ways that qvl knows ({', '.join(PRE_TOKENIZERS)})"
    )


def _sentencepiece_vocabulary(checkpoint: Checkpoint, size: int) -> tuple[Vocabulary, dict[str, Any]]:
    """Return a SentencePiece vocabulary and its metadata, from tokenizer.model."""
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_file=str(checkpoint.folder / "tokenizer.model"))
    except (OSError, RuntimeError) as error:
        raise checkpoint.error(f"its tokenizer.model is damaged ({error}); download it again") from None
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    vocabulary = {
        token: (model.id_to_piece(token), next((kind for kind, test in tests.items() if test(token)), TokenType.NORMAL))
        for token in range(len(model))
    }
    scores = [model.get_score(token) if token in vocabulary else -10000.0 for token in range(size)]
    return vocabulary, {
        "model": "llama",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": model.normalize("a") != "a",
    }


def _chat_template(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    """Return the chat template. The processor's is preferred, since the tokenizer's may not handle pictures."""
    if (checkpoint.folder / "chat_template.jinja").exists():
        return read_text(checkpoint.folder / "chat_template.jinja")
    for config in (checkpoint.json("chat_template.json"), checkpoint.json("processor_config.json"), settings):
        template = config.get("chat_template")
        if isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        if template:
            return str(template)
    log.warning("%s has no chat template", checkpoint.name)
    return None
