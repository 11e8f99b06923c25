"""transformers on a checkpoint: the truth."""

import contextlib
import functools
import json

import numpy as np


class Transformers:
    def __init__(self, folder):
        import torch
        import transformers

        self.torch = torch
        config = transformers.AutoConfig.from_pretrained(folder)
        kind = (
            transformers.AutoModelForImageTextToText
            if hasattr(config, "vision_config")
            else transformers.AutoModelForCausalLM
        )
        if config.model_type == "qwen2_5_omni":
            kind = transformers.Qwen2_5OmniThinkerForConditionalGeneration
            config = config.thinker_config
        self.model = kind.from_pretrained(folder, config=config, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.folder = folder

    def inputs(self, parts, pictures):
        import transformers

        messages = [{"role": "user", "content": parts}]
        if self.model.config.model_type == "llama":
            messages[0]["content"] = parts[0]["text"]
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        if self.model.config.model_type == "idefics3":
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
            return processor(
                text=processor.apply_chat_template(messages, add_generation_prompt=True),
                images=pictures,
                return_tensors="pt",
            )

        if self.model.config.model_type == "internvl":
            return self._tiled_inputs(parts, pictures)

        return self.inputs_of(self.prompt(parts), pictures)

    def inputs_of(self, text, pictures):
        """Qwen's processor class needs torchvision, for video. These are its steps for pictures."""
        import transformers

        inputs = {}
        if pictures:
            inputs = dict(
                transformers.Qwen2VLImageProcessorPil.from_pretrained(self.folder)(pictures, return_tensors="pt")
            )
            pad = self.tokenizer.convert_ids_to_tokens(self.model.config.image_token_id)
            pieces = text.split(pad)
            counts = [*(inputs["image_grid_thw"].prod(1) // 4).tolist(), 0]
            text = "".join(piece + pad * count for piece, count in zip(pieces, counts, strict=True))
        inputs |= self.tokenizer(text, return_tensors="pt")
        if not hasattr(self.model.config, "vision_config") or "omni" in self.model.config.model_type:
            return inputs
        return inputs | {"mm_token_type_ids": (inputs["input_ids"] == self.model.config.image_token_id).int()}

    def _tiled_inputs(self, parts, pictures):
        """The steps of InternVL's processor, which needs torchvision too."""
        import transformers

        inputs = {}
        text = self.prompt(parts)
        if pictures:
            processor = transformers.GotOcr2ImageProcessorPil.from_pretrained(self.folder)
            inputs = dict(processor(pictures, crop_to_patches=True, return_tensors="pt"))
            first, *rest = text.split("<IMG_CONTEXT>")
            counts = (inputs.pop("num_patches") * self.model.config.image_seq_length).tolist()
            text = first + "".join(
                f"<img>{'<IMG_CONTEXT>' * n}</img>{each}" for n, each in zip(counts, rest, strict=True)
            )
        return inputs | dict(self.tokenizer(text, return_tensors="pt"))

    def prompt(self, parts):
        stated = self.folder / "chat_template.json"  # or else the tokenizer has it
        template = json.loads(stated.read_text())["chat_template"] if stated.exists() else None
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": parts}], chat_template=template, add_generation_prompt=True, tokenize=False
        )

    def logits(self, parts, pictures=()):
        with self.torch.no_grad():
            return np.asarray(self.model(**self.inputs(parts, pictures)).logits[0])

    def logits_pruned(self, parts, picture, kept, answer=()):
        """With only the picture's tokens that are `kept`, in the tower and in the prompt. Each keeps its position."""
        torch, model = self.torch, self.model.model
        inputs, kept = self.inputs(parts, [picture]), self.torch.tensor(kept)
        tokens, kinds, grid = (inputs[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw"))
        more = torch.tensor([answer], dtype=tokens.dtype)
        tokens, kinds = torch.cat([tokens, more], 1), torch.cat([kinds, 0 * more], 1)
        positions, _ = model.get_rope_index(tokens, mm_token_type_ids=kinds, image_grid_thw=grid)
        stays, patches = kinds[0] == 0, kept.repeat_interleave(4)
        stays[kinds[0] == 1] = kept

        def prune(block, given, options):
            x = given[0][patches] if block is model.visual.blocks[0] else given[0]
            options["position_embeddings"] = tuple(each[patches] for each in options["position_embeddings"])
            return (x,), options | {"cu_seqlens": torch.tensor([0, len(x)], dtype=torch.int32)}

        with contextlib.ExitStack() as hooks, torch.no_grad():
            for block in model.visual.blocks:
                hooks.enter_context(block.register_forward_pre_hook(prune, with_kwargs=True))
            seen = model.visual(inputs["pixel_values"], grid)
            embeddings, is_picture = model.get_input_embeddings()(tokens[:, stays]), kinds[:, stays] == 1
            embeddings[is_picture] = seen.pooler_output
            features = getattr(seen, "deepstack_features", None)
            deepstack = {"visual_pos_masks": is_picture, "deepstack_visual_embeds": features} if features else {}
            hidden = model.language_model(inputs_embeds=embeddings, position_ids=positions[..., stays], **deepstack)
            return np.asarray(self.model.lm_head(hidden.last_hidden_state)[0])

    def logits_routed_by(self, scores, parts, pictures):
        """With the experts that these `scores` choose, [tokens, experts] for each layer. Also returns by how much its
        own score for any of them falls short of being chosen."""
        routers = [each for name, each in self.model.named_modules() if name.endswith("mlp.gate")]
        shortfalls = [0.0]

        def reroute(theirs, router, _, output):
            own = output[0]
            chosen = self.torch.tensor(theirs).topk(router.top_k).indices
            shortfalls.append(float((own.topk(router.top_k).values[:, -1:] - own.gather(1, chosen)).max()))
            return own, own.gather(1, chosen).softmax(1), chosen

        with contextlib.ExitStack() as hooks:
            for router, theirs in zip(routers, scores, strict=True):
                hooks.enter_context(router.register_forward_hook(functools.partial(reroute, theirs)))
            return self.logits(parts, pictures), max(shortfalls)

    def greedy(self, parts, pictures, count, ends):
        """Without the token that ends the answer."""
        inputs = self.inputs(parts, pictures)
        tokens = self.model.generate(
            **inputs, max_new_tokens=count, do_sample=False, use_cache=True, eos_token_id=list(ends)
        )
        return [token for token in tokens[0, inputs["input_ids"].shape[1] :].tolist() if token not in ends]
