"""Read a folder in the form of olmOCR-Bench with Granite-Docling in qvl, transformers and llama.cpp, and score each.

    python -m bench.ocr FOLDER WORK [--order qvl,transformers,qvl,llama.cpp,qvl] [--parallel 1]

Each run is a new process, timed from its start to its last Markdown file, which goes under WORK. The peers follow the
model's card: a page at 144 dpi, greedy decoding, and `docling-core`'s Markdown. qvl's loop guard stops their loops,
which would otherwise take most of their time. Only qvl then tries again. transformers reads one page at a time.
llama.cpp decodes `--parallel` pages together. Each of its settings first reads two pages, and the fastest goes on.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import pypdfium2
from PIL import Image

from bench.engines import Setting, add_setting_flags, chosen_settings
from bench.ocr_score import report
from qvl.files.gguf import GgufFile
from qvl.loading.sources import from_hub
from qvl.outputs.loops import LoopGuard
from qvl.system.machine import default_threads
from qvl.text.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
MAX_TOKENS = 8192
TRIAL_TOKENS = 1000  # about a page's answer


def with_transformers(pages: Sequence[Image.Image], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yield the tokens of each page's answer."""
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(GRANITE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(GRANITE, dtype=torch.float32).eval()
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)

    for page in pages:
        inputs = processor(text=text, images=[page], return_tensors="pt")
        guard = LoopGuard(tokenizer)
        loops = transformers.StoppingCriteriaList(
            [lambda ids, _, guard=guard: torch.tensor([guard.trips_at(int(ids[0, -1]))])]
        )
        tokens = model.generate(
            **inputs, max_new_tokens=MAX_TOKENS, do_sample=False, use_cache=True, stopping_criteria=loops
        )
        yield tokens[0, inputs["input_ids"].shape[1] :].tolist()


def with_llama_cpp(
    pages: Sequence[Image.Image], tokenizer: Tokenizer, setting: Setting, parallel: int, limit: int = MAX_TOKENS
) -> Iterator[list[int]]:
    """Yield the tokens of each page's answer, decoding `parallel` pages together."""
    from tools.llama_peer import LlamaCpp, Row

    text = f"<|start_of_role|>user<|end_of_role|><__media__>{PROMPT}<|end_of_text|>\n"
    text += "<|start_of_role|>assistant<|end_of_role|>"
    context = parallel * (limit + 2048)
    with LlamaCpp(*from_hub(f"{GRANITE}:q8_0"), default_threads(), context, *setting, sequences=parallel) as peer:
        for first in range(0, len(pages), parallel):
            rows = []
            for sequence, page in enumerate(pages[first : first + parallel]):
                token = int(peer.read(text, [page], sequence).argmax())
                rows.append(Row(token, peer.position, sequence))
            answers, guards = [[] for _ in rows], [LoopGuard(tokenizer) for _ in rows]
            while rows:
                for row in rows:
                    answers[row.sequence].append(row.token)
                rows = [
                    row
                    for row in rows
                    if row.token not in tokenizer.end_tokens
                    and len(answers[row.sequence]) < limit
                    and not guards[row.sequence].trips_at(row.token)
                ]
                tokens = peer.decode(rows).argmax(axis=1).tolist() if rows else []
                rows = [Row(token, row.position + 1, row.sequence) for row, token in zip(rows, tokens, strict=True)]
            yield from answers


PEERS = ("transformers", "llama.cpp")


def render(pdf: Path) -> list[Image.Image]:
    return [page.render(scale=2).to_pil().convert("RGB") for page in pypdfium2.PdfDocument(pdf)]


def granite_tokenizer() -> Tokenizer:
    return Tokenizer(GgufFile(from_hub(f"{GRANITE}:q8_0")[0]))


def fastest(settings: list[Setting], pages: Sequence[Image.Image], parallel: int) -> Setting:
    """Return the setting with which llama.cpp reads `pages` soonest."""
    tokenizer = granite_tokenizer()

    def seconds(setting: Setting) -> float:
        began = time.perf_counter()
        tokens = sum(map(len, with_llama_cpp(pages, tokenizer, setting, parallel, TRIAL_TOKENS)))
        print(f"llama.cpp, {setting}: {tokens} tokens in {(took := time.perf_counter() - began):.0f} s")
        return took

    return min(settings, key=seconds) if settings[1:] else settings[0]


def run_peer(flags: argparse.Namespace) -> None:
    from docling_core.types.doc import DoclingDocument, DocTagsDocument

    pdfs, tokenizer = flags.folder / "pdfs", granite_tokenizer()
    documents = {pdf.relative_to(pdfs): render(pdf) for pdf in sorted(pdfs.rglob("*.pdf"))}
    pages = [page for each in documents.values() for page in each]
    if flags.peer == "transformers":
        answers = with_transformers(pages, tokenizer)
    else:
        answers = with_llama_cpp(pages, tokenizer, chosen_settings(flags)[0], flags.parallel)
    for name, pictures in documents.items():
        parts = []
        for number, picture in enumerate(pictures, 1):
            tokens = next(answers)
            print(f"  {flags.peer}, {name}: {len(tokens)} tokens", flush=True)
            tagged = DocTagsDocument.from_doctags_and_image_pairs([tokenizer.decode(tokens)], [picture])
            parts += [f"<!-- page {number} -->", DoclingDocument.load_from_doctags(tagged).export_to_markdown()]
        (path := (flags.work / flags.peer / name).with_suffix(".md")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(parts), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--order", default="qvl,transformers,qvl,llama.cpp,qvl")
    parser.add_argument("--parallel", type=int, default=1, help="how many pages llama.cpp decodes together")
    add_setting_flags(parser)
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    pdfs = flags.folder / "pdfs"
    if flags.peer:
        run_peer(flags)
        return
    sys.stdout.reconfigure(line_buffering=True)
    pages = sum(len(pypdfium2.PdfDocument(each)) for each in pdfs.rglob("*.pdf"))
    subprocess.run([sys.executable, "-m", "qvl", "warmup", "-hf", f"{GRANITE}:q8_0"], check=True)
    order, theirs = flags.order.split(","), ["bench.ocr", flags.folder, flags.work, f"--parallel={flags.parallel}"]
    if "llama.cpp" in order:
        trial = [render(each)[0] for each in sorted(pdfs.rglob("*.pdf"))[-2:]]
        best = fastest(chosen_settings(flags), trial, flags.parallel)
        theirs += [f"--{name}={'on' if value else 'off'}" for name, value in best._asdict().items()]
    rates = defaultdict(list)
    for name in order:
        shutil.rmtree(output := flags.work / name, ignore_errors=True)
        ours = ["qvl", "ocr", pdfs, "-o", output, "-hf", f"{GRANITE}:q8_0", "--log-disable"]
        began = time.perf_counter()
        command = ours if name == "qvl" else [*theirs, "--peer", name]
        if subprocess.run([sys.executable, "-m", *command], check=False).returncode not in (0, 3):
            sys.exit(f"{name} failed")
        rates[name].append(3600 * pages / (time.perf_counter() - began))
        print(f"{name}: {rates[name][-1]:.0f} pages an hour; tests passed: {report(flags.folder, output)}")
    for name in rates.keys() & PEERS if "qvl" in rates else ():
        print(f"qvl against {name}: {median(rates['qvl']) / median(rates[name]):.2f}x")


if __name__ == "__main__":
    main()
