"""`qvl perplexity`: measure perplexity, and KL divergence from a base model.

The flags for text are llama-perplexity's.
"""

import argparse
import contextlib
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.plain import user_path
from qvl.files.text import text_pieces
from qvl.options.loading import PRECISIONS
from qvl.system.notices import note
from qvl.system.progress import counting

if TYPE_CHECKING:
    from qvl.engine.engine import Engine
    from qvl.evaluate.passages import Passage
    from qvl.evaluate.perplexity import Evaluation

log = logging.getLogger("qvl")

DESCRIPTION = """Measure how well a model predicts a text, or answers about pictures, and compare it with another.

  qvl perplexity -m Q4_K_M.gguf -f wiki.test.raw
  qvl perplexity -m Q4_K_M.gguf -f wiki.test.raw --base-model BF16.gguf
  qvl perplexity -m BF16.gguf --mmproj Q8_0.gguf --base-mmproj F16.gguf --jsonl questions.jsonl
  qvl perplexity -m Q4_K_M.gguf --mmproj Q8_0.gguf --base-model BF16.gguf --base-mmproj F16.gguf -f pages/

For a text, -c is the size of a chunk (default: 512)."""


def build_parser() -> Parser:
    parser = Parser("qvl perplexity", DESCRIPTION, "qvl perplexity -m FILE (-f FILE | --jsonl FILE) [flags]")
    add_model_flags(parser)
    add = parser.add_argument_group("what to score").add_argument
    add("-f", "--file", "-bf", "--binary-file", metavar="FILE", help="a text, or a folder of pictures and PDFs")
    add("-p", "--prompt", metavar="TEXT", help="the text itself, or what to ask about the pictures")
    add("--jsonl", metavar="FILE", help='rows of {"image": PATH, "prompt": TEXT, "answer": TEXT}; answers are scored')
    add("--chunks", type=int, default=-1, metavar="N", help="most chunks, rows or pages (default: all)")
    add("--ppl-stride", type=int, default=0, metavar="N", help="start chunks N tokens apart, and score their last N")
    add = parser.add_argument_group("comparing").add_argument
    add("--base-model", metavar="FILE", help="compare with this model, or OWNER/REPO[:QUANT]; no file is written")
    add("--base-mmproj", metavar="FILE", help="the base's projector (default: --mmproj)")
    add("--base-precision", choices=PRECISIONS, help="the base's (default: --precision)")
    add("--kl-divergence-base", "--save-all-logits", metavar="FILE", help="save the logits, in llama.cpp's format")
    add("--kl-divergence", action="store_true", help="compare with that file, on its own text, and do not write it")
    add = parser.add_argument_group("output").add_argument
    add("--diagnose", action="store_true", help="list the worst tokens and each layer's range, and compare layers")
    add("--json", action="store_true", help="print only one JSON object")
    add("--ppl-output-type", type=int, choices=(0, 1), default=0, help="1 gives a line to each chunk")
    add("-s", "--seed", "-n", "--n-predict", "--predict", help=argparse.SUPPRESS)  # nothing is sampled
    add("--no-escape", action="store_true", help=argparse.SUPPRESS)
    return parser


def _compares_directly(flags: argparse.Namespace) -> bool:
    """Return whether a base model runs beside the model, as opposed to a file of saved logits or no base."""
    return bool(flags.base_model or flags.base_mmproj or flags.base_precision)


def _check_flags(flags: argparse.Namespace) -> None:
    """Refuse flags that are empty, out of range or in conflict."""
    texts = [flags.file] if flags.pictures else [flags.file, flags.prompt]
    sources = [each for each in (*texts, flags.jsonl) if each is not None]
    has_answers = flags.jsonl or flags.pictures
    if "" in (flags.file, flags.jsonl, flags.base_model, flags.base_mmproj, flags.kl_divergence_base):
        raise QvlError("a file's name is empty; check the flags, and any shell variable in them")
    if flags.kl_divergence and not flags.kl_divergence_base:
        raise QvlError("--kl-divergence compares with the file in --kl-divergence-base; --base-model needs neither")
    if flags.kl_divergence_base and _compares_directly(flags):
        raise QvlError("--kl-divergence-base holds the logits of one model; to write it, give the base as -m, alone")
    if has_answers and flags.ppl_stride:
        raise QvlError("--ppl-stride cuts a text, and rows are scored whole; leave it out")
    if len(sources) > 1 or not (sources or flags.kl_divergence):
        raise QvlError("give one thing to score: a text with -f or -p, or rows with --jsonl")
    if flags.kl_divergence_base and (has_answers or flags.ppl_stride):
        raise QvlError("a file of logits holds plain chunks; with pictures, --jsonl or --ppl-stride, use --base-model")
    if flags.base_mmproj and not has_answers:
        raise QvlError("a text never reaches the projector; to compare projectors, give pictures with -f or --jsonl")
    if flags.diagnose and flags.prune_patches and _compares_directly(flags):
        raise QvlError("--diagnose compares the models token by token, and --prune-patches drops some; leave one out")
    if flags.chunks < -1 or flags.chunks == 0:
        raise QvlError(f"--chunks is {flags.chunks}; give 1 or more, or -1 for all")
    if flags.file and flags.file.lower().endswith(".jsonl"):
        log.warning("%s is scored as plain text; for rows of pictures and answers, give it with --jsonl", flags.file)


def _load_base_model(flags: argparse.Namespace) -> "Engine":
    """Load the base model: the model's flags, overridden by the --base ones, without adapters, KV types or pruning."""
    changes: dict[str, Any] = {"lora": [], "cache_type_k": None, "cache_type_v": None, "ignored": []}
    changes |= {"prune_patches": False, "prune_tolerance": None}
    if flags.base_model:
        changes |= {"model": flags.base_model, "hf_repo": None, "hf_file": None}
    changes |= {"mmproj": flags.base_mmproj or flags.mmproj, "precision": flags.base_precision or flags.precision}
    return load_model(argparse.Namespace(**vars(flags) | changes), unquantized=True)


def _without_last_newline(parts: Iterable[str]) -> Iterator[str]:
    """Yield the parts of a streamed text, without the newline at the very end."""
    held = ""
    for part in filter(None, parts):
        yield held
        held = part
    yield held.removesuffix("\n")


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.engine.chunks import CHUNK_TOKENS, Chunks
    from qvl.engine.engine import Engine
    from qvl.evaluate.base_file import BaseFile, writing_base
    from qvl.evaluate.passages import questions, text_chunks, text_passages
    from qvl.evaluate.perplexity import Evaluation
    from qvl.evaluate.pictures import Asker, holds_pictures, pages_in

    flags.pictures = bool(flags.file) and holds_pictures(flags.file)
    _check_flags(flags)
    # Check the inputs first, so that a mistake is found before a model is downloaded.
    max_chunks = max(flags.chunks, 0)  # 0 means all
    saved = BaseFile(user_path(flags.kl_divergence_base)) if flags.kl_divergence else None
    if flags.jsonl:
        rows = [*itertools.islice(questions(flags.jsonl), max_chunks or None)]
        if not rows:
            raise QvlError(f"{flags.jsonl} has no rows; write one JSON object to a line")
    elif flags.pictures:
        pages = pages_in(flags.file, max_chunks or None)
    else:
        if saved and (flags.file or flags.prompt or flags.ctx_size not in (None, saved.size)):
            note(f"{saved.path} brings its own text, in chunks of {saved.size}", logging.INFO)
        flags.ctx_size = saved.size if saved else CHUNK_TOKENS if flags.ctx_size is None else flags.ctx_size
        flags.no_mmproj = True
        if flags.ctx_size < 3 or not 0 <= flags.ppl_stride < flags.ctx_size:
            raise QvlError("-c is the size of a chunk; give 3 or more, and a smaller --ppl-stride")
        parts = (
            _without_last_newline(text_pieces(flags.file)) if flags.file and not saved else iter([flags.prompt or ""])
        )
        parts = itertools.chain([next(parts)], parts)  # opens the file now, so that a bad path fails early

    engine = load_model(flags, unquantized=True)  # a checkpoint is the yardstick for its quantizations
    evaluation = Evaluation(engine, _load_base_model(flags) if _compares_directly(flags) else saved, flags.diagnose)
    base = evaluation.base if isinstance(evaluation.base, Engine) else engine
    probe = engine.conversation("?")
    if (flags.jsonl or flags.pictures) and base.render(probe) != engine.render(probe):
        log.warning("the chat templates differ, which adds to the divergence; --chat-template-file sets both")
    if flags.base_model and base.info.files.projector and base.info.files.projector == engine.info.files.projector:
        note("both models use the same projector, so its own error is not measured; --base-mmproj names the base's")
    if flags.pictures:
        asker = Asker(base, flags.prompt)
        for page in pages:  # find a bad picture now, not after hours of scoring
            asker.request(page)
        answered = (passage for _, passage in asker.passages(dict(enumerate(pages))) if passage)
        _score_and_report(flags, evaluation, answered, len(pages), "page")
        return
    if flags.jsonl:
        for row in rows:
            row.passage(engine)
        _score_and_report(flags, evaluation, (row.passage(engine) for row in rows), len(rows), "row")
        return
    tokenizer = engine.tokenizer
    size = flags.ctx_size
    if saved:
        chunks = Chunks(saved.tokens[: max_chunks * size or None], size)
    else:
        chunks = text_chunks(parts, flags.file or "the text", tokenizer, size, flags.ppl_stride, max_chunks)
    log.info("scoring the last %d tokens of %d chunks of %d", chunks.scored, len(chunks), size)
    with contextlib.ExitStack() as stack:
        if flags.kl_divergence_base and not saved:
            evaluation.save = stack.enter_context(
                writing_base(user_path(flags.kl_divergence_base), chunks, len(tokenizer))
            )
        _score_and_report(flags, evaluation, text_passages(chunks), len(chunks), "chunk")


def _score_and_report(
    flags: argparse.Namespace, evaluation: "Evaluation", passages: Iterable["Passage"], count: int, unit: str
) -> None:
    """Score the passages, printing running figures, and then print the summary. `unit` is "chunk", "row" or "page"."""
    from qvl.cli import perplexity_report as report
    from qvl.engine.runner import NotFinite

    failure = None
    compares = evaluation.base is not None
    step = flags.ppl_stride or flags.ctx_size or 1
    if compares and not flags.json:
        print(report.COMPARISON_HEADING)
    try:
        # No progress bar is needed where a terminal shows the running figures.
        for number, passage in enumerate(counting(passages, count, unit, bar=flags.json or not sys.stdout.isatty())):
            evaluation.add(passage)
            if not flags.json:
                position = number * step if flags.ppl_output_type else None
                print(report.running_line(evaluation.tally, number + 1, position), end="", flush=True)
    except NotFinite as error:
        if not evaluation.diagnosis:
            raise
        failure = error

    if not (failure or evaluation.tally.count):
        raise QvlError("the model wrote nothing about any picture; ask another question with -p")
    summary: dict[str, Any] = {"failure": str(failure)} if failure else {f"{unit}s": count} | evaluation.tally.summary()
    if evaluation.diagnosis:
        summary["diagnosis"] = evaluation.diagnosis.summary()
    if flags.json:
        print(json.dumps(summary))
    else:
        print()
        if evaluation.diagnosis:
            print(*report.diagnosis_lines(summary["diagnosis"], compares), "", sep="\n")
        if compares and not failure:
            print(*report.comparison_lines(summary), sep="\n")
        elif not failure:
            print(report.closing_line(summary), flush=True)
            # Older versions of llama-perplexity write this line to stdout, and newer ones to stderr.
            if not _stdout_is_stderr():
                log.info("%s", report.closing_line(summary))
    if failure:
        raise QvlError(str(failure).partition(";")[0] + "; the diagnosis says where they first appear")


def _stdout_is_stderr() -> bool:
    """Return whether stdout and stderr go to the same file or terminal."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    return False
