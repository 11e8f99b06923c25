"""transformers on video and sound.

Its processor classes for video need torchvision, so these are their steps for frames that need no resizing.
`tests/real_processors.py` checks the whole path against the classes themselves.
"""

import numpy as np

from tests.support.truth import Transformers


class TransformersInTime(Transformers):
    def _video(self, frames, rate, fps):
        """Its inputs, and the text that takes the place of its marker."""
        import transformers

        torch = self.torch
        kind = self.model.config.model_type
        total = len(frames)
        wanted = min(max(total / rate * fps, 4), total)
        if kind.startswith("qwen3"):
            chosen = np.linspace(0, total - 1, int(wanted)).round().astype(int).tolist()
        else:
            chosen = torch.arange(0, total, total / (wanted // 2 * 2)).int().tolist()
        pairs = np.reshape(chosen + chosen[-1:] * (len(chosen) % 2), (-1, 2))
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        stills = processor([frames[each] for each in pairs.ravel()], do_resize=False, return_tensors="pt")
        _, rows, columns = stills["image_grid_thw"][0].tolist()
        patches = stills["pixel_values"].reshape(len(pairs), 2, rows * columns, 3, 2, -1)[..., 0, :]
        inputs = {
            "pixel_values_videos": patches.permute(0, 2, 3, 1, 4).reshape(len(pairs) * rows * columns, -1),
            "video_grid_thw": torch.tensor([[len(pairs), rows, columns]]),
        }
        if kind == "qwen2_5_vl":
            inputs["second_per_grid_ts"] = torch.tensor([2 / (len(chosen) / total * rate)])
        if "omni" in kind:
            inputs["video_second_per_grid"] = torch.tensor([2 / fps])
            return inputs, ("<|VIDEO|>", "<|VIDEO|>" * (len(pairs) * rows * columns // 4))
        marker = "<|vision_start|>{}<|vision_end|>".format
        pads = "<|video_pad|>" * (rows * columns // 4)
        stamped = "".join(f"<{(a / rate + b / rate) / 2:.1f} seconds>{marker(pads)}" for a, b in pairs)
        return inputs, (marker("<|video_pad|>"), stamped if kind.startswith("qwen3") else marker(pads * len(pairs)))

    def _sound(self, samples):
        import transformers

        extractor = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=300)
        mel = extractor(samples, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
        count = ((int(mel["attention_mask"].sum()) - 1) // 2 + 1 - 2) // 2 + 1
        inputs = {"input_features": mel["input_features"], "feature_attention_mask": mel["attention_mask"]}
        return inputs, ("<|AUDIO|>", "<|AUDIO|>" * count)

    def _still(self, picture):
        import transformers

        inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(self.folder)([picture], return_tensors="pt")
        token = self.tokenizer.decode(self.model.config.image_token_id)
        return dict(inputs), (token, token * (int(inputs["image_grid_thw"].prod()) // 4))

    def inputs(self, parts, media):
        """`media` has at most one of each kind: a picture, (frames, their rate, fps), and samples."""
        inputs = {}
        text = self.prompt(parts)
        config = self.model.config
        for each in media:
            is_video = isinstance(each, tuple)
            is_sound = isinstance(each, np.ndarray)
            more, replacement = self._video(*each) if is_video else self._sound(each) if is_sound else self._still(each)
            inputs = inputs | more
            text = text.replace(*replacement)
        inputs |= self.tokenizer(text, return_tensors="pt")
        kinds = (inputs["input_ids"] == config.image_token_id) + 2 * (inputs["input_ids"] == config.video_token_id)
        return inputs | ({} if "omni" in config.model_type else {"mm_token_type_ids": kinds.int()})
