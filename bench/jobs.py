"""Time whole jobs through the command, the library and the server, beside another checkout of qvl and llama.cpp.

    python -m bench.jobs FOLDER [--against CHECKOUT] [--llama] [--only launch,embed] [--pages DIR] [--scans DIR]

FOLDER is as for `bench.compare`. Each engine has a process of its own, and they take turns. A job is set up and warmed
first, and then timed for each round. Jobs use only documented names, so that an earlier release can run them too.
llama.cpp has flash attention and repacking on. Run nothing else meanwhile.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np

import qvl
from qvl.loading.sources import from_hub
from qvl.system.machine import default_threads
from tools.client import serving
from tools.random_weights import ensure_files, write_model
from tools.shapes import SIZES

GRANITE = "ibm-granite/granite-docling-258M:q8_0"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join(" ".join(topics.values()).split())
TEXTS = [" ".join(PROSE[at : at + 60 + at % 140].split()[1:-1]) for at in range(0, 301_000, 301)]
QUERY = "How is a name looked up?"
SAMPLED = {"ignore_eos": True, "draft_tokens": 0, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
RANDOM = np.random.default_rng(0)
Job = Callable[[], object]


def noise(width: int, height: int) -> np.ndarray:
    return RANDOM.integers(0, 256, (height, width, 3), np.uint8)


def tokens(count: int) -> list[int]:
    return RANDOM.integers(1000, 40_000, count).tolist()


def command(*arguments: object) -> None:
    words = [sys.executable, "-m", "qvl", *map(str, arguments)]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 3), done.stderr  # 3 is for an incomplete page


class Jobs:
    """Each public method sets a job up, and returns it. By default the model has Qwen3.5-0.8B's shapes."""

    def __init__(self, flags: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._flags = flags
        self._stack = stack
        self._work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._model, self._f16_mmproj, self._mmproj = ensure_files(flags.folder, "3.5-0.8B")

    def _experts(self) -> Path:
        """Return a model with four of the 35B-A3B's layers."""
        if not (path := self._flags.folder / "random-35B-A3B-4-layers.gguf").exists():
            write_model(path, SIZES["3.5-35B-A3B"]._replace(layers=4))
        return path


class QvlJobs(Jobs):
    def _ocr(self, inputs: Path) -> Job:
        command("warmup", "-hf", GRANITE)
        flags = "-hf", GRANITE, "--format", "md,json,pdf"
        return lambda: command("ocr", inputs, "-o", tempfile.mkdtemp(dir=self._work), *flags)

    def pages(self) -> Job:
        return self._ocr(self._flags.pages)

    def scans(self) -> Job:
        return self._ocr(self._flags.scans)

    def _first_token(self, mmproj: Path, width: int, height: int) -> Job:
        model = qvl.load(self._model, mmproj, image_max_tokens=2048)
        model.generate("Read.", [noise(400, 400)], max_tokens=1)
        return lambda: model.generate("Read.", [noise(width, height)], max_tokens=1)

    def first_token(self) -> Job:
        return self._first_token(self._mmproj, 1184, 1696)

    def f16_mmproj(self) -> Job:
        return self._first_token(self._f16_mmproj, 1184, 1696)

    def _decode(self, sequences: int, count: int) -> Job:
        """The prompts are in the prefix cache by the time of the rounds."""
        model = qvl.load(self._model, cache_ram=4096)
        prompts = [tokens(2000) for _ in range(sequences)]
        model.generate_batch(prompts, max_tokens=3, **SAMPLED)
        return lambda: model.generate_batch(prompts, max_tokens=count, **SAMPLED)

    def decode_16(self) -> Job:
        return self._decode(16, 64)

    def decode_1(self) -> Job:
        return self._decode(1, 200)

    def launch(self) -> Job:
        (job := lambda: command("-m", self._model, "-p", "Hi", "-n", 1))()
        return job

    def embed(self) -> Job:
        """1,000 texts of 10 to 35 words, with SmolLM2-135M."""
        (model := qvl.load(SMOLLM)).embed(TEXTS[:40])
        return lambda: model.embed(TEXTS)

    def embed_served(self) -> Job:
        client, _ = self._stack.enter_context(serving("-hf", SMOLLM, "--embeddings"))
        assert client.ask("/v1/embeddings", {"input": TEXTS[:40]})[0] == 200
        return lambda: client.ask("/v1/embeddings", {"input": TEXTS})

    def rerank(self) -> Job:
        (model := qvl.load(SMOLLM)).rerank(QUERY, TEXTS[:40])
        return lambda: model.rerank(QUERY, TEXTS)

    def perplexity(self) -> Job:
        """Eight chunks of 512 tokens, from launch."""
        (text := self._work / "text.txt").write_text(PROSE[:40_000], "utf-8")
        command("perplexity", "-m", self._model, "-f", text, "--chunks", 1)
        return lambda: command("perplexity", "-m", self._model, "-f", text, "--chunks", 8)

    def convert(self) -> Job:
        """SmolLM2-1.7B to Q8_0."""
        return lambda: command("convert", checkpoint(), "--outtype", "q8_0", "--outdir", emptied(self._work))

    def video(self) -> Job:
        """32 frames of 448x256, to the first token."""
        model = qvl.load(self._model, self._mmproj)

        def job() -> object:
            video = {"type": "video", "video": [noise(448, 256) for _ in range(32)]}
            return model.generate("What happens?", [video], max_tokens=1)

        job()
        return job

    def experts(self) -> Job:
        """A prompt of 512 tokens, and an answer of 64."""
        model = qvl.load(self._experts())
        (job := lambda: model.generate(tokens(512), max_tokens=64, **SAMPLED))()
        return job

    def long_chat(self) -> Job:
        """16,000 tokens, and an answer of 128."""
        (model := qvl.load(self._model)).generate(tokens(100), max_tokens=2)
        return lambda: model.generate(tokens(16_000), max_tokens=128, **SAMPLED)


def checkpoint() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", allow_patterns=["*.json", "model.safetensors"])


def emptied(folder: Path) -> Path:
    for each in folder.iterdir():
        each.unlink()
    return folder


class LlamaJobs(Jobs):
    """The same jobs, through llama.cpp's library. It is given tokens, and takes the likeliest, which costs it least."""

    def _peer(self, model: Path, mmproj: Path | None = None, **options: Any) -> Any:
        from tools.llama_peer import LlamaCpp

        peer = LlamaCpp(model, mmproj, default_threads(), **options)
        peer.feed(tokens(8))  # pages in the weights
        return peer

    def _first_token(self, mmproj: Path) -> Job:
        from PIL import Image

        peer = self._peer(self._model, mmproj)
        return lambda: peer.read("<__media__>Read.", [Image.fromarray(noise(1184, 1696))])

    def first_token(self) -> Job:
        return self._first_token(self._mmproj)

    def f16_mmproj(self) -> Job:
        return self._first_token(self._f16_mmproj)

    def launch(self) -> Job:
        script = f"from tools.llama_peer import LlamaCpp; LlamaCpp({str(self._model)!r}, repack=False).feed([1] * 10)"
        return lambda: subprocess.run([sys.executable, "-c", script], check=True)

    def _last_rows(self, prompts: list[list[int]]) -> Job:
        """It gets the prompts that qvl builds, 16 at a time."""
        from tools.llama_peer import Row

        peer = self._peer(from_hub(SMOLLM)[0], context=4096, sequences=16)

        def job() -> None:
            for first in range(0, len(prompts), 16):
                peer.roll_back(0)
                pack = enumerate(prompts[first : first + 16])
                peer.decode(
                    [Row(token, at, row, at == len(own) - 1) for row, own in pack for at, token in enumerate(own)]
                )

        return job

    def _prompts(self, builder: Callable[[Any], Any]) -> list[list[int]]:
        with qvl.load(SMOLLM) as model:
            request = builder(model._engine).request  # noqa: SLF001
            return [request([each]).prompt.token_keys.tolist() for each in TEXTS]

    def embed(self) -> Job:
        from qvl.retrieval import Embedder

        return self._last_rows(self._prompts(Embedder))

    def rerank(self) -> Job:
        from qvl.retrieval import Reranker

        return self._last_rows(self._prompts(lambda engine: Reranker(engine, [QUERY])))

    def perplexity(self) -> Job:
        """Only the logits are timed, without loading or scoring."""
        peer = self._peer(self._model)
        return lambda: [(peer.roll_back(0), peer.feed(tokens(512), wanted=256)) for _ in range(8)] and None

    def convert(self) -> Job:
        from tests.support.llama_converter import run_converter

        output = self._work / "model.gguf"
        return lambda: run_converter("convert_hf_to_gguf.py", [checkpoint(), "--outtype", "q8_0", "--outfile", output])

    def _answer(self, model: Path, prompt: int, answer: int) -> Job:
        peer = self._peer(model, context=prompt + answer)

        def job() -> None:
            peer.roll_back(0)
            logits = peer.feed(tokens(prompt))
            for _ in range(answer - 1):
                logits = peer.feed([logits.argmax()])

        return job

    def experts(self) -> Job:
        (job := self._answer(self._experts(), 512, 64))()
        return job

    def long_chat(self) -> Job:
        return self._answer(self._model, 16_000, 128)


def serve(flags: argparse.Namespace) -> None:
    """Set one job up, and then time it once for each line of stdin."""
    with contextlib.ExitStack() as stack:
        job = getattr((LlamaJobs if flags.llama else QvlJobs)(flags, stack), flags.job)()
        print("ready", flush=True)
        for _ in sys.stdin:
            began = time.perf_counter()
            job()
            print(time.perf_counter() - began, flush=True)


@contextlib.contextmanager
def engine(checkout: Path, *arguments: object) -> Iterator[Callable[[], float]]:
    """Start this file in a checkout, and yield a function that times one round."""
    words = [sys.executable, "-P", __file__, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [checkout, checkout / "kernels"]))}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=checkout, env=environment, **pipes) as process:
        assert process.stdin and process.stdout and process.stdout.readline() == "ready\n"

        def one_round() -> float:
            time.sleep(0.2)  # the other engine's threads must have stopped spinning
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield one_round


def main() -> None:
    names = [name for name in vars(QvlJobs) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("folder", "--against", "--pages", "--scans"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--llama", action="store_true", help="time llama.cpp too, where it can do the job")
    parser.add_argument("--only", type=lambda text: text.split(","), default=names, help=",".join(names))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.job:
        return serve(flags)
    here = Path(__file__).resolve().parent.parent
    for job in (each for each in flags.only if getattr(flags, each, True)):
        given = flags.folder, "--job", job, "--pages", flags.pages or here, "--scans", flags.scans or here
        engines = {"qvl": engine(here, *given)}
        engines |= {"the other checkout": engine(flags.against, *given)} if flags.against else {}
        engines |= {"llama.cpp": engine(here, *given, "--llama")} if flags.llama and hasattr(LlamaJobs, job) else {}
        with contextlib.ExitStack() as stack:
            timers = [stack.enter_context(each) for each in engines.values()]
            ours, *theirs = map(median, zip(*([each() for each in timers] for _ in range(flags.rounds)), strict=True))
        others = (
            f"; {name} {each:.2f} s, {each / ours:.2f}x" for name, each in zip([*engines][1:], theirs, strict=True)
        )
        print(f"{job}: qvl {ours:.2f} s", *others, sep="", flush=True)
    return None


if __name__ == "__main__":
    main()
