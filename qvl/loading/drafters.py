"""Which drafter a model gets, and whether it fits."""

import logging

import numpy as np

from qvl.engine.speculative.drafters import Drafter, DraftHead, DraftModel
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.models.decoder import Decoder
from qvl.models.draft_heads import TARGET_KEY, Eagle3, MultiTokenPrediction
from qvl.models.families import architecture_of
from qvl.models.layers.config import DecoderConfig
from qvl.models.spec import EAGLE3
from qvl.models.weights import WeightLoader
from qvl.text.tokenizer import TokenType

log = logging.getLogger("qvl")


def _ordinary_tokens(file: GgufFile) -> list[tuple[int, str]]:
    """Models of one family differ in their control tokens, and in how far they are padded."""
    tokens = file.texts("tokenizer.ggml.tokens")
    types = file.array("tokenizer.ggml.token_type")
    return [(each, tokens[each]) for each in np.flatnonzero(types[: len(tokens)] == TokenType.NORMAL).tolist()]


def _own_block(weights: WeightLoader, target: Decoder) -> Drafter | None:
    if f"blk.{DecoderConfig(weights.file).draft_layers.start}.nextn.eh_proj.weight" not in weights:
        return None
    try:
        return DraftHead(MultiTokenPrediction(weights, target), target)
    except QvlError as error:  # the model does not need it
        log.warning("its block for multi-token prediction is not used: %s", error)
        return None


def load_drafter(file: GgufFile, target: Decoder, draft: GgufFile | None) -> Drafter | None:
    """`file` is the target's. Without a `draft` it may have a block for multi-token prediction."""
    cache_types = target.heads.key_type, target.heads.value_type
    if not draft:
        return _own_block(WeightLoader(file), target)

    advice = f"it is a draft for another model than {file.path}, so use one that was made for that"
    if draft.is_projector or draft.is_adapter:
        raise draft.error("this is a projector or an adapter; a draft is a small language model, or an EAGLE-3 head")
    is_head = draft.architecture == EAGLE3
    if (not is_head or "tokenizer.ggml.tokens" in draft.metadata) and _ordinary_tokens(draft) != _ordinary_tokens(file):
        raise QvlError(f"{draft.path} has another vocabulary; {advice}")
    if not is_head and "blk.0.attn_norm.weight" not in draft and draft.architecture == file.architecture:
        return DraftHead(MultiTokenPrediction(WeightLoader(draft, advice), target), target)
    if not is_head:
        return DraftModel(Decoder(draft, architecture_of(draft), target.compute, *cache_types), target.vocabulary)

    wanted = {
        "architecture": (
            draft.text(TARGET_KEY, file.architecture).removesuffix("moe"),
            file.architecture.removesuffix("moe"),
        ),
        "width": (draft.integer(f"{EAGLE3}.target_hidden_size"), target.width),
        "vocabulary": (draft.integer(f"{EAGLE3}.vocab_size", target.vocabulary), target.vocabulary),
    }
    for name, (theirs, ours) in wanted.items():
        if theirs != ours:
            raise draft.error(f"its target's {name} is {theirs}, and the model's is {ours}; {advice}")
    return DraftHead(Eagle3(WeightLoader(draft, advice), target), target)
