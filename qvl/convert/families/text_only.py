"""Converts Qwen2, Qwen3 and Llama checkpoints. InternVL and SmolVLM use the same decoders."""

from qvl.convert.experts import EXPERT_NAMES, stack_experts
from qvl.convert.language import DECODER_NAMES, CheckpointFormat, pair_neighbours
from qvl.models.families.text_only import LLAMA_DECODER, QWEN2_DECODER, QWEN3_DECODER, QWEN3_MOE_DECODER

TEXT_FORMATS = {
    QWEN2_DECODER: CheckpointFormat({}),
    QWEN3_DECODER: CheckpointFormat({}),
    QWEN3_MOE_DECODER: CheckpointFormat({"norm_topk_prob": False}, DECODER_NAMES | EXPERT_NAMES, (stack_experts,)),
    LLAMA_DECODER: CheckpointFormat(
        {"max_position_embeddings": 2048, "num_attention_heads": 32}, DECODER_NAMES, (pair_neighbours,)
    ),
}
