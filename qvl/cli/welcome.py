"""What `qvl` says when it is given no arguments: how to start, and which model suits this machine."""

from typing import NamedTuple

from qvl.system.machine import available_memory
from qvl.system.progress import readable_size

GIB = 1 << 30
PAGE_READER = "mradermacher/LightOnOCR-3-0.8B-GGUF:Q8_0"
SMALL_PAGE_READER = "ibm-granite/granite-docling-258M"


class Suggestion(NamedTuple):
    """A model to recommend, with the memory that it needs."""

    repository: str
    download: float  # GiB, with its projector
    needs: float  # GiB of free memory: the files, the KV cache of 8,192 tokens, and the work on one page


# Largest first. On a CPU a dense model above 8B is too slow for a chat; the 30B MoE has only 3B active per token.
CHAT_MODELS = (
    Suggestion("Qwen/Qwen3-VL-30B-A3B-Instruct-GGUF", 18.0, 24),
    Suggestion("Qwen/Qwen3-VL-8B-Instruct-GGUF", 5.4, 9),
    Suggestion("Qwen/Qwen3-VL-4B-Instruct-GGUF", 2.8, 5),
    Suggestion("Qwen/Qwen3-VL-2B-Instruct-GGUF", 1.5, 3),
    Suggestion("HuggingFaceTB/SmolVLM-256M-Instruct", 0.5, 0),
)


def welcome() -> str:
    """Return the text, which suggests the largest chat model that fits in free memory."""
    free = available_memory()
    chat = next(each for each in CHAT_MODELS if each.needs * GIB <= free)
    return f"""qvl asks vision-language models about pictures, documents and video, on this machine's CPU.
It has {readable_size(free)} of memory free, so start with one of these. The first run downloads the model.

To chat, or to ask about a picture (a download of about {chat.download:g} GiB):
  qvl -hf {chat.repository}
  qvl -hf {chat.repository} --image photo.jpg -p "What is this?"

To read scans and PDFs into Markdown (with qvl's `ocr` extra). The first is about 1 GiB, and its makers report
85.4 on olmOCR-Bench. The second is 0.5 GiB, and is the reader that qvl is tested with:
  qvl ocr scans -o out -hf {PAGE_READER}
  qvl ocr scans -o out -hf {SMALL_PAGE_READER}

To use a model that you have, from Ollama, LM Studio, llama.cpp or as a GGUF file:
  qvl models
  qvl -m NAME

`qvl --help` lists the flags and the other commands."""
