"""What `/api/tags`, `/api/ps` and `/api/show` say about the model."""

import hashlib
from datetime import UTC, datetime

from qvl.engine.info import ModelInfo
from qvl.files.gguf import quantization_name
from qvl.server.dialects.fields import Json

VERSION = "0.24.0"  # of Ollama, whose API this follows. Clients choose features by it.
NEVER = "2262-01-01T00:00:00Z"  # when the model is unloaded. A later year overflows Go's nanoseconds.


class Cards:
    """The model's descriptions, which never change."""

    def __init__(self, info: ModelInfo, name: str, embeds: bool) -> None:
        facts = info.facts
        size = f"{facts.parameters / 1e9:.1f}B" if facts.parameters >= 1e9 else f"{facts.parameters / 1e6:.0f}M"
        details = {
            "parent_model": "",
            "format": "gguf",
            "family": facts.architecture,
            "families": [facts.architecture],
            "parameter_size": size,
            "quantization_level": quantization_name(facts.file_type) or "unknown",
        }
        modified = datetime.fromtimestamp(facts.modified, UTC).isoformat()
        # Hashing the files would take minutes, and clients use the digest only to tell models apart.
        digest = hashlib.sha256(repr((name, facts.bytes, modified)).encode()).hexdigest()
        self.listed: Json = {"name": name, "model": name, "modified_at": modified, "size": facts.bytes}
        self.listed |= {"digest": digest, "details": details}
        self.running = self.listed | {"expires_at": NEVER, "size_vram": 0, "context_length": info.context_size}
        # `ollama run` prints vectors, and not answers, for a model that can embed.
        abilities = {"embedding": embeds, "completion": not embeds, "tools": not embeds}
        abilities |= {"vision": "image" in facts.media, "thinking": facts.thinks}
        self.shown: Json = {
            "modified_at": modified,
            "template": facts.chat_template,
            "details": details,
            "capabilities": [each for each, has in abilities.items() if has],
            "model_info": {
                "general.architecture": facts.architecture,
                "general.parameter_count": facts.parameters,
                f"{facts.architecture}.context_length": info.context_size,
            },
        }
