"""From a file to the logits, against transformers' own processors. They need torchvision: see docs/testing.md."""

import copy
import json

import numpy as np
import pytest
from PIL import Image

import qvl
from tests.support.checkpoints import IDS
from tests.support.media import chirp, frames_of, video_of, wav_of
from tests.support.numbers import relative_error
from tests.support.truth import Transformers

QUESTION = {"type": "text", "text": "What happens?"}


def processor_of(truth):
    """With the limits on pixels that Qwen published."""
    import transformers

    kind, images = truth.model.config.model_type, transformers.Qwen2VLImageProcessor.from_pretrained(truth.folder)
    template = json.loads((truth.folder / "chat_template.json").read_text())["chat_template"]
    parts = {"image_processor": images, "tokenizer": truth.tokenizer, "chat_template": template}
    if kind.startswith("qwen3"):
        video = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824})
        return transformers.Qwen3VLProcessor(video_processor=video, **parts)
    parts["video_processor"] = transformers.Qwen2VLVideoProcessor(
        size={"shortest_edge": 3136, "longest_edge": 12845056}
    )
    if "omni" not in kind:
        return (transformers.Qwen2VLProcessor if kind == "qwen2_vl" else transformers.Qwen2_5_VLProcessor)(**parts)
    names = {f"{each}_token": f"<|{each.upper()}|>" for each in ("image", "video", "audio")}
    names |= {f"{sense}_{end}_token": f"<|{sense}_{end}|>" for sense in ("vision", "audio") for end in ("bos", "eos")}
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(truth.folder, extra_special_tokens=names)
    assert len(parts["tokenizer"]) == len(IDS)
    extractor = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=300)
    return transformers.Qwen2_5OmniProcessor(feature_extractor=extractor, **parts)


def inputs_of(truth, kind, **media):
    return processor_of(truth)(text=truth.prompt([{"type": kind}, QUESTION]), return_tensors="pt", **media)


def check(files, truth, path, inputs):
    with truth.torch.no_grad():
        want = np.asarray(truth.model(**inputs).logits[0])
    got = qvl.load(files.model, files.mmproj, precision="exact").logits(QUESTION["text"], [path])
    print(f"relative error: {relative_error(got, want):.1e}")
    assert relative_error(got, want) < 2e-5


@pytest.mark.parametrize("size", [(224, 448), (150, 100)])
@pytest.mark.parametrize(("count", "rate"), [(43, 12), (100, 30), (5, 25)])
@pytest.mark.parametrize("kind", ["qwen2", "qwen25", "omni", "qwen3_vl", "qwen3_5"])
def test_video(request, generated, tmp_path, kind, count, rate, size):
    """torchvision and Pillow round a resized pixel differently. So the pixels are compared first, and then the logits
    for Pillow's."""
    from transformers.video_utils import load_video

    (path := tmp_path / "clip.mp4").write_bytes(video_of(frames_of(count, size), rate, "mp4", "libx264"))
    frames, metadata = load_video(str(path), backend="pyav")
    files = generated(kind) if "_" in kind else request.getfixturevalue(kind)
    sampling = {"fps": 2, "do_sample_frames": True, "size": {"shortest_edge": 3136, "longest_edge": 25165824}}
    truth = Transformers(files.folder)
    own = inputs_of(truth, "video", videos=[frames], video_metadata=[copy.copy(metadata)], **sampling)
    read_at = (own["video_grid_thw"][0, [2, 1]] * (16 if "_" in kind else 14)).tolist()
    resized = np.stack([Image.fromarray(each).resize(read_at, Image.Resampling.BICUBIC) for each in frames])
    inputs = inputs_of(truth, "video", videos=[resized], video_metadata=[metadata], **sampling)
    levels = (
        (own["pixel_values_videos"] - inputs["pixel_values_videos"]).abs().max() * 255 * (0.5 if "_" in kind else 0.26)
    )
    assert round(float(levels)) <= 2  # one for each direction of resizing
    check(files, truth, path, inputs)


def test_sound(omni, tmp_path):
    (path := tmp_path / "chirp.wav").write_bytes(wav_of(chirp(83_333)))
    truth = Transformers(omni.folder)
    check(omni, truth, path, inputs_of(truth, "audio", audio=[chirp(83_333)]))
