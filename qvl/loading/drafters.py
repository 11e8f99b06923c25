"""Loads the drafter for speculative decoding, and checks that it matches the target model."""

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
    """Return (id, text) for each normal token. Models of one family differ in their control and padding tokens."""
    tokens = file.texts("tokenizer.ggml.tokens")
    types = file.array("tokenizer.ggml.token_type")
    return [(each, tokens[each]) for each in np.flatnonzero(types[: len(tokens)] == TokenType.NORMAL).tolist()]


def _builtin_mtp_head(weights: WeightLoader, target: Decoder) -> Drafter | None:
    """Return a drafter for the target's own multi-token prediction (MTP) block, if its file has a usable one."""
    if f"blk.{DecoderConfig(weights.file).draft_layers.start}.nextn.eh_proj.weight" not in weights:
        return None
    try:
        return DraftHead(MultiTokenPrediction(weights, target), target)
    except QvlError as error:  # the model still works without speculative decoding
        log.warning("its block for multi-token prediction is not used: %s", error)
        return None


def load_drafter(file: GgufFile, target: Decoder, draft: GgufFile | None) -> Drafter | None:
    """Return the drafter for `target`, which was loaded from `file`, or None if there is none.

    `draft` is a small language model, an EAGLE-3 head, or a multi-token prediction (MTP) block in a file of its own.
    Without it, the target's own MTP block is used, if it has one.
    """
    cache_types = target.heads.key_type, target.heads.value_type
    if not draft:
        return _builtin_mtp_head(WeightLoader(file), target)

    advice = f"it is a draft for another model than {file.path}, so use one that was made for that"
    if draft.is_projector or draft.is_adapter:
        raise draft.error("this is a projector or an adapter; a draft is a small language model, or an EAGLE-3 head")
    is_eagle3 = draft.architecture == EAGLE3
    if (not is_eagle3 or "tokenizer.ggml.tokens" in draft.metadata) and _ordinary_tokens(draft) != _ordinary_tokens(
        file
    ):
        raise QvlError(f"{draft.path} has another vocabulary; {advice}")
    # A file of the target's architecture without a first layer holds only an MTP block.
    if not is_eagle3 and "blk.0.attn_norm.weight" not in draft and draft.architecture == file.architecture:
        return DraftHead(MultiTokenPrediction(WeightLoader(draft, advice), target), target)
    if not is_eagle3:
        return DraftModel(Decoder(draft, architecture_of(draft), target.compute, *cache_types), target.vocabulary)

    must_match = {
        "architecture": (
            draft.text(TARGET_KEY, file.architecture).removesuffix("moe"),
            file.architecture.removesuffix("moe"),
        ),
        "width": (draft.integer(f"{EAGLE3}.target_hidden_size"), target.width),
        "vocabulary": (draft.integer(f"{EAGLE3}.vocab_size", target.vocabulary), target.vocabulary),
    }
    for name, (expected, actual) in must_match.items():
        if expected != actual:
            raise draft.error(f"its target's {name} is {expected}, and the model's is {actual}; {advice}")
    return DraftHead(Eagle3(WeightLoader(draft, advice), target), target)
