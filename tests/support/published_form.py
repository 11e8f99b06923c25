"""A test checkpoint with all that a published one states. Other converters do not know transformers' defaults."""

import json
import shutil

import numpy as np
import safetensors.numpy

from tests.support.checkpoints import write_json

CLASSES = {
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniModel",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def as_published(source, folder):
    """Its weights are rounded to f16, in which Ollama stores them, so that no converter changes a value."""
    import transformers

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("gguf"))
    files = {path.name: json.loads(path.read_text("utf-8")) for path in folder.glob("*.json")}
    config = files["config.json"]
    config["architectures"] = [CLASSES[config["model_type"]]]
    own = config.get("thinker_config", config)
    loaded = transformers.AutoConfig.from_pretrained(source)
    loaded = getattr(loaded, "thinker_config", loaded)
    text = own.get("text_config", own)
    text.setdefault("rms_norm_eps", loaded.get_text_config().rms_norm_eps)
    if config["model_type"].startswith("qwen3_5"):
        text |= {"mtp_num_hidden_layers": 1, "full_attention_interval": 3}
    if "vision_config" in own:
        for key in ("patch_size", "spatial_merge_size", "temporal_patch_size", "in_channels", "hidden_act"):
            own["vision_config"].setdefault(key, getattr(loaded.vision_config, key))
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(source)
        files["preprocessor_config.json"] |= {key: [*getattr(processor, key)] for key in ("image_mean", "image_std")}
    files["tokenizer_config.json"] |= files["chat_template.json"]
    write_json(folder, files)

    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    rounded = {name: values.astype(np.float16).astype(np.float32) for name, values in tensors.items()}
    safetensors.numpy.save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    return folder
