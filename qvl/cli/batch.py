"""`qvl batch`: answer a prompt for many files, in a run that can be resumed, and export the results."""

import argparse
import contextlib
import importlib.util
import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qvl.cli.answers import add_answer_flags, answer_options
from qvl.cli.model_flags import add_model_flags, model_arguments
from qvl.cli.parser import Parser
from qvl.cli.prompts import add_prompt_flags, read_wording, with_untrimmed_files
from qvl.errors import QvlError, printable
from qvl.files.plain import exists, user_path
from qvl.options.loading import LoadOptions
from qvl.system.progress import counting

if TYPE_CHECKING:
    from qvl.batch.items import Input
    from qvl.batch.job import Job
    from qvl.batch.plan import BatchPlan
    from qvl.batch.results import Results
    from qvl.engine.engine import Engine

log = logging.getLogger("qvl")

DESCRIPTION = """Ask about many files, and write a line of JSON for each. The same command resumes.
Without INPUTS it only exports.

  qvl batch scans -o results.jsonl -m model.gguf --mmproj mmproj.gguf -p "Read this page."
  qvl batch -o results.jsonl --csv results.csv"""
SOME_FAILED = 3  # the exit status when any item failed
SHOWN_FAILURES = 5
PREFIX_CACHE_MIB = 64  # enough for a long system prompt, which is all that different files share


def build_parser() -> Parser:
    parser = Parser(
        "qvl batch", DESCRIPTION, "qvl batch INPUTS -o FILE (-m FILE --mmproj FILE | -hf OWNER/REPO) -p TEXT"
    )
    add = parser.add_argument_group("batch").add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUTS",
        help="folders, files, patterns like 'scans/**/*.pdf', CSV or JSONL manifests",
    )
    add("-o", "--output", required=True, metavar="FILE", help="the results, as JSONL")
    add("--per", choices=("page", "document"), default="page", help="what gets one answer (default: page)")
    add("--retry-failed", action="store_true", help="redo the rows that have an error")
    add("--ray", nargs="?", const="", metavar="ADDRESS", help="run on a Ray cluster (default: one on this machine)")
    add = parser.add_argument_group("exports").add_argument
    add("--csv", metavar="FILE", help="a table, with a column for each field of a JSON answer")
    add("--text-dir", metavar="FOLDER", help="a text file for each input")
    add("--draw", metavar="FOLDER", help="a copy of each picture whose answer has boxes or points, with those on it")
    add_model_flags(parser)
    add_prompt_flags(parser)
    add_answer_flags(parser)
    return parser


def _prepare(flags: argparse.Namespace, inputs: Sequence["Input"], results: "Results") -> tuple["Engine", "Job"]:
    """Load the model and build the job. Anything that would fail for every item fails here, once."""
    from qvl.batch.job import (
        Job,
        describe_files,
        describe_settings,
        is_default_conversion,
        options_for_resume,
        settle_run,
    )
    from qvl.loading.loader import load_engine
    from qvl.options.settings import Settings

    wording = read_wording(flags)
    options = answer_options(flags)
    loading = model_arguments(flags)
    if not wording.question and (without_prompt := [each.id for each in inputs if not each.prompt]):
        raise QvlError(f"there is no prompt for {without_prompt[0]}; give one with -p or -f, or in a manifest's column")
    if flags.ray is not None and not importlib.util.find_spec("ray"):
        raise QvlError('--ray needs qvl\'s `ray` extra; run `pip install "ray[data]"`')
    Settings().updated(options)  # validates them before the model is loaded
    # If no input repeats, large caches would fill memory and save no work.
    if len({each.files for each in inputs}) == len(inputs):
        caches = {"cache_ram": PREFIX_CACHE_MIB, "vision_cache_ram": 0}
        loading |= {name: size for name, size in caches.items() if loading[name] is None}

    engine = load_engine(LoadOptions(**loading))
    files = describe_files(engine)
    if results.run and results.run.get("model") != files["model"] and is_default_conversion(loading["model"], engine):
        # The run may have begun before safetensors were quantized by default, and then it goes on as it began.
        loading["unquantized"] = True
        engine = load_engine(LoadOptions(**loading))
        files = describe_files(engine)
    engine.check_medium("image", inputs[0].id)
    if flags.draw:
        engine.check_grounding()
    options = options_for_resume(engine, options, results)
    settings = engine.defaults.updated(options)
    if results.run:  # it may have begun before prompt files were trimmed, and then it goes on as it began
        untrimmed = with_untrimmed_files(wording, flags)
        if describe_settings(loading, untrimmed, settings, flags.per)["prompt"] == results.run.get("prompt"):
            wording = untrimmed
    # A trial request finds errors in the chat template and the schema.
    engine.prepare_one(**wording._replace(question="?").arguments, **options)
    described = files | describe_settings(loading, wording, settings, flags.per)
    return engine, Job(loading, wording, options, settle_run(described, settings, results, flags.retry_failed))


def _answer_pending(flags: argparse.Namespace, inputs: Sequence["Input"], results: "Results") -> "BatchPlan":
    """Answer the items that still need it, here or on a Ray cluster, and store each row as it arrives."""
    from qvl.batch.answering import answered_rows
    from qvl.batch.cluster import rows_from_ray
    from qvl.batch.plan import plan

    engine, job = _prepare(flags, inputs, results)
    planned = plan(inputs, results, flags.per == "page", flags.retry_failed)
    pending = planned.pending
    parallel = engine.info.parallel
    changed = (
        f"; changed inputs: {len(planned.changed)}, such as {printable(planned.changed[0])}" if planned.changed else ""
    )
    log.info("items: %d, already done: %d%s", len(planned.items), len(planned.items) - len(pending), changed)
    if pending:
        local = flags.ray is None
        rows = answered_rows(engine, job, pending) if local else rows_from_ray(flags.ray, job, pending, parallel)
        origins = {each.id: results.origin_of(each) for each in {item.input for item in pending}}
        try:
            with contextlib.closing(rows):
                for row in counting(rows, len(pending), "item", bar=True, together=parallel):
                    results.put(row | {"origin": origins[row["id"]]})
        except KeyboardInterrupt:
            log.info("what is finished is in %s, and the same command goes on from there", flags.output)
            raise
        finally:
            results.flush()
    if planned.changed and exists(results.replaced_path):
        log.warning("note: the earlier answers to inputs that have changed are kept in %s", results.replaced_path)
    return planned


def _summarize(planned: "BatchPlan", results: "Results") -> int:
    """Log the outcome, and return the number of items that have failed, in this run or an earlier one."""
    keys = {(each.input.id, each.page) for each in planned.items}
    entries = results.all_entries()
    current = [each for each in entries if (each.id, each.page) in keys]
    failed = [each for each in current if each.error]
    finish_reasons = Counter(each.finish_reason for each in current)
    for entry in failed[:SHOWN_FAILURES]:
        page = f", page {entry.page}" if entry.page else ""
        log.warning("failed: %s%s: %s", printable(entry.id), page, printable(entry.error or ""))
    for item in planned.unreadable[:SHOWN_FAILURES]:
        log.warning("the earlier rows of %s are kept: %s", printable(item.input.id), item.fault)
    counts = {
        "answered": len(current) - len(failed),
        "failed": len(failed),
        "unreadable now": len(planned.unreadable),
        "cut off at a limit": finish_reasons["length"],
        "stopped in a loop": finish_reasons["loop"],
        "with warnings": sum(each.has_warnings for each in current),
        "rows kept from earlier runs": len(entries) - len(current),
    }
    summary = ", ".join(f"{count} {what}" for what, count in counts.items() if count or what == "answered")
    advice = "; --retry-failed redoes the failures" if failed else ""
    log.log(logging.WARNING if failed else logging.INFO, "%s: %s%s", results.path, summary, advice)
    return len(failed) + len(planned.unreadable)


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.batch.exports import Exports
    from qvl.batch.inputs import list_inputs
    from qvl.batch.results import locked_results
    from qvl.media.pages import page_ranges

    page_ranges(flags.pages)  # validates --pages
    path = user_path(flags.output)
    exports = Exports(*(user_path(each) if each else None for each in (flags.csv, flags.text_dir, flags.draw)))
    if not flags.inputs and not (any(exports) and exists(path)):
        raise QvlError("give the folders, files or manifests to read; or results that exist, and an export like --csv")
    if not flags.inputs and (flags.model or flags.hf_repo or flags.ray is not None):
        raise QvlError(
            "there are no inputs for the model; name them first, as in `qvl batch scans -o results.jsonl ...`"
        )
    with locked_results(path) as results:
        exports.check(path)
        listed = list_inputs(flags.inputs, [path, *filter(None, exports)]) if flags.inputs else []
        inputs = [each._replace(pages=each.pages or flags.pages) for each in listed]
        failures = _summarize(_answer_pending(flags, inputs, results), results) if inputs else 0
        exports.write(results, inputs)
    if failures:
        raise SystemExit(SOME_FAILED)
