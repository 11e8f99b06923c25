"""Read a folder in the form of olmOCR-Bench with Granite-Docling in qvl, transformers and llama.cpp, and score each.

    python -m bench.ocr FOLDER WORK [--order qvl,transformers,qvl,llama.cpp,qvl]

Each run is a new process, timed from its start to its last Markdown file, which goes under WORK. The peers follow the
model's card: a page at 144 dpi, greedy decoding, and `docling-core`'s Markdown. They read one page at a time, and
qvl's loop guard stops their loops, which would otherwise take most of their time. Only qvl then tries again.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pypdfium2
from PIL import Image

from bench.ocr_score import report
from qvl.files.gguf import GgufFile
from qvl.loading.sources import from_hub
from qvl.outputs.loops import LoopGuard
from qvl.system.machine import default_threads
from qvl.text.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
MAX_TOKENS = 8192

Reader = Callable[[Image.Image], list[int]]  # from a page to its answer's tokens


def with_transformers(tokenizer: Tokenizer) -> Reader:
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(GRANITE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(GRANITE, dtype=torch.float32).eval()
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)

    def read(page: Image.Image) -> list[int]:
        inputs = processor(text=text, images=[page], return_tensors="pt")
        guard = LoopGuard(tokenizer)
        loops = transformers.StoppingCriteriaList([lambda ids, _: torch.tensor([guard.trips_at(int(ids[0, -1]))])])
        tokens = model.generate(
            **inputs, max_new_tokens=MAX_TOKENS, do_sample=False, use_cache=True, stopping_criteria=loops
        )
        return tokens[0, inputs["input_ids"].shape[1] :].tolist()

    return read


def with_llama_cpp(tokenizer: Tokenizer) -> Reader:
    from tools.llama_peer import LlamaCpp

    peer = LlamaCpp(*from_hub(f"{GRANITE}:q8_0"), threads=default_threads(), context=MAX_TOKENS + 2048)
    text = f"<|start_of_role|>user<|end_of_role|><__media__>{PROMPT}<|end_of_text|>\n"
    text += "<|start_of_role|>assistant<|end_of_role|>"

    def read(page: Image.Image) -> list[int]:
        guard = LoopGuard(tokenizer)
        tokens = [int(peer.read(text, [page]).argmax())]
        while tokens[-1] not in tokenizer.end_tokens and len(tokens) < MAX_TOKENS and not guard.trips_at(tokens[-1]):
            tokens.append(int(peer.feed(tokens[-1:])[0].argmax()))
        return tokens

    return read


PEERS = {"transformers": with_transformers, "llama.cpp": with_llama_cpp}


def run_peer(name: str, pdfs: Path, output: Path) -> None:
    from docling_core.types.doc import DoclingDocument, DocTagsDocument

    tokenizer = Tokenizer(GgufFile(from_hub(f"{GRANITE}:q8_0")[0]))
    read = PEERS[name](tokenizer)
    for pdf in sorted(pdfs.rglob("*.pdf")):
        parts = []
        for number, page in enumerate(pypdfium2.PdfDocument(pdf), 1):
            picture = page.render(scale=2).to_pil().convert("RGB")
            began = time.perf_counter()
            tokens = read(picture)
            print(f"  {name}, {pdf.name}: {len(tokens)} tokens in {time.perf_counter() - began:.0f} s", flush=True)
            tagged = DocTagsDocument.from_doctags_and_image_pairs([tokenizer.decode(tokens)], [picture])
            parts += [f"<!-- page {number} -->", DoclingDocument.load_from_doctags(tagged).export_to_markdown()]
        (path := (output / pdf.relative_to(pdfs)).with_suffix(".md")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(parts), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--order", default="qvl,transformers,qvl,llama.cpp,qvl")
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    pdfs = flags.folder / "pdfs"
    if flags.peer:
        run_peer(flags.peer, pdfs, flags.work / flags.peer)
        return
    sys.stdout.reconfigure(line_buffering=True)
    pages = sum(len(pypdfium2.PdfDocument(each)) for each in pdfs.rglob("*.pdf"))
    subprocess.run([sys.executable, "-m", "qvl", "warmup", "-hf", f"{GRANITE}:q8_0"], check=True)
    rates = defaultdict(list)
    for name in flags.order.split(","):
        shutil.rmtree(output := flags.work / name, ignore_errors=True)
        ours = ["qvl", "ocr", pdfs, "-o", output, "-hf", f"{GRANITE}:q8_0", "--log-disable"]
        began = time.perf_counter()
        command = ours if name == "qvl" else ["bench.ocr", flags.folder, flags.work, "--peer", name]
        if subprocess.run([sys.executable, "-m", *command], check=False).returncode not in (0, 3):
            sys.exit(f"{name} failed")
        rates[name].append(3600 * pages / (time.perf_counter() - began))
        print(f"{name}: {rates[name][-1]:.0f} pages an hour; tests passed: {report(flags.folder, output)}")
    for name in rates.keys() & PEERS.keys() if "qvl" in rates else ():
        print(f"qvl against {name}: {median(rates['qvl']) / median(rates[name]):.2f}x")


if __name__ == "__main__":
    main()
