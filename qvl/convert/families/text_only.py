"""Converts Qwen2, Qwen3 and Llama checkpoints. InternVL and SmolVLM use the same decoders."""

from qvl.convert.experts import EXPERT_NAMES, stack_experts
from qvl.convert.language import DECODER_NAMES, DecoderConversion, permute_qk_for_rope
from qvl.models.families.text_only import LLAMA_DECODER, QWEN2_DECODER, QWEN3_DECODER, QWEN3_MOE_DECODER

TEXT_CONVERSIONS = {
    QWEN2_DECODER: DecoderConversion({}),
    QWEN3_DECODER: DecoderConversion({}),
    QWEN3_MOE_DECODER: DecoderConversion({"norm_topk_prob": False}, DECODER_NAMES | EXPERT_NAMES, (stack_experts,)),
    LLAMA_DECODER: DecoderConversion(
        {"max_position_embeddings": 2048, "num_attention_heads": 32}, DECODER_NAMES, (permute_qk_for_rope,)
    ),
}
