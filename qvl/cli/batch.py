"""`qvl batch`: answer a prompt for many files, in a run that can be resumed, and export the results."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from qvl.cli.answers import add_answer_flags, answer_options
from qvl.cli.model_flags import add_model_flags, model_arguments
from qvl.cli.parser import Parser
from qvl.cli.prompts import add_prompt_flags, read_wording, with_untrimmed_files
from qvl.cli.run_flags import SOME_FAILED, add_run_flags, check_run_flags
from qvl.errors import QvlError
from qvl.files.plain import exists, user_path
from qvl.options.loading import LoadOptions
from qvl.options.locales import check_locale

if TYPE_CHECKING:
    from qvl.batch.items import Input
    from qvl.batch.job import Job
    from qvl.batch.results import Results
    from qvl.engine.engine import Engine
    from qvl.inputs.wording import Wording

DESCRIPTION = """Ask about many files, and write a line of JSON for each. The same command resumes.
Without INPUTS it only exports.

  qvl batch scans -o results.jsonl -m model.gguf --mmproj mmproj.gguf -p "Read this page."
  qvl batch invoices -o results.jsonl --xlsx invoices.xlsx -m model.gguf --fields "number, date:date, total:number"
  qvl batch -o results.jsonl --csv results.csv"""
PREFIX_CACHE_MIB = 64  # enough for a long system prompt, which is all that different files share


def build_parser() -> Parser:
    parser = Parser(
        "qvl batch", DESCRIPTION, "qvl batch INPUTS -o FILE (-m FILE --mmproj FILE | -hf OWNER/REPO) -p TEXT"
    )
    add = add_run_flags(parser, "FILE", "the results, as JSONL")
    add("--per", choices=("page", "document"), default="page", help="what gets one answer (default: page)")
    add("--fields", metavar="LIST", help='what to read, like "date:date, total:number, items:[name, amount:number]"')
    add = parser.add_argument_group("exports").add_argument
    add("--csv", metavar="FILE", help="a table, with a column for each field of a JSON answer")
    add("--xlsx", metavar="FILE", help="the same for Excel: text stays text, dates are dates, and doubts are marked")
    add("--text-dir", metavar="FOLDER", help="a text file for each input")
    add("--draw", metavar="FOLDER", help="a copy of each picture whose answer has boxes or points, with those on it")
    add_model_flags(parser)
    add_prompt_flags(parser)
    add_answer_flags(parser)
    return parser


def _prepare(flags: argparse.Namespace, inputs: Sequence["Input"], results: "Results") -> tuple["Engine", "Job"]:
    """Load the model and build the job. Anything that would fail for every item fails here, once."""
    from qvl.batch import earlier, fields
    from qvl.batch.answering import ask_once
    from qvl.batch.job import describe_files, describe_settings, new_job
    from qvl.loading.loader import load_engine
    from qvl.options.settings import Settings

    wording = read_wording(flags)
    options = answer_options(flags)
    loading = model_arguments(flags)

    recorded: dict[str, Any] = {}

    def digest(key: str, wording: "Wording", **changes: Any) -> str:
        return describe_settings(loading, wording, Settings().updated(options | changes), flags.per)[key]

    def is_stored(key: str, wording: "Wording", **changes: Any) -> bool:
        return digest(key, wording, **changes) == (results.run or {}).get(key)

    if flags.fields is not None:
        if options["json_schema"] is not None:
            raise QvlError("both --fields and a JSON schema say what to read; leave one out")
        wording = wording._replace(question=wording.question or fields.PROMPT)
        stored, asked = earlier.schemas_of_fields(
            flags.fields, lambda each: is_stored("schema", wording, json_schema=each)
        )
        recorded["schema"] = digest("schema", wording, json_schema=stored)
        options |= {"json_schema": asked, "as_printed": True}
    if results.run and is_stored("prompt", untrimmed := with_untrimmed_files(wording, flags)):
        wording = untrimmed  # the first release kept the white space at the end of a prompt's file
    if not wording.question and (without_prompt := [each.id for each in inputs if not each.prompt]):
        raise QvlError(f"there is no prompt for {without_prompt[0]}; give one with -p or -f, or in a manifest's column")
    Settings().updated(options)  # validates them before the model is loaded
    # If no input repeats, large caches would fill memory and save no work.
    if len({each.files for each in inputs}) == len(inputs):
        caches = {"cache_ram": PREFIX_CACHE_MIB, "vision_cache_ram": 0}
        loading |= {name: size for name, size in caches.items() if loading[name] is None}

    engine = load_engine(LoadOptions(**loading))
    recorded |= describe_files(engine)
    if earlier.began_unquantized(engine, recorded["model"], results):
        engine = load_engine(LoadOptions(**loading, unquantized=True))
        recorded |= describe_files(engine)
    engine.check_medium("image", inputs[0].id)
    if flags.draw:
        engine.check_grounding()
    options |= earlier.unadvised_options(engine, options, results)
    return engine, new_job(engine, results, wording, options, ask_once, flags.retry_failed, flags.per, **recorded)


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.batch.checks import settle_documents
    from qvl.batch.exports import Exports
    from qvl.batch.inputs import list_inputs
    from qvl.batch.results import Results, locked_results
    from qvl.batch.run import Run

    check_run_flags(flags)
    check_locale(flags.locale)
    path = user_path(flags.output)
    names = flags.csv, flags.xlsx, flags.text_dir, flags.draw
    exports = Exports(*(user_path(each) if each else None for each in names))
    if not flags.inputs and (flags.dry_run or not (any(exports) and exists(path))):
        raise QvlError("give the folders, files or manifests to read; or results that exist, and an export like --csv")
    if not flags.inputs and (flags.model or flags.hf_repo or flags.ray is not None):
        raise QvlError(
            "there are no inputs for the model; name them first, as in `qvl batch scans -o results.jsonl ...`"
        )
    failures = 0
    with contextlib.nullcontext(Results(path, read_only=True)) if flags.dry_run else locked_results(path) as results:
        exports.check(path)
        listed = list_inputs(flags.inputs, [path, *filter(None, exports)]) if flags.inputs else []
        inputs = [each._replace(pages=each.pages or flags.pages) for each in listed]
        if not flags.dry_run:
            exports.make_folders()
        if inputs:
            run = Run(*_prepare(flags, inputs, results), results, flags.ray)
            planned = run.plan(inputs, flags.retry_failed, flags.limit)
            if flags.dry_run:
                print(run.forecast(planned))
                return
            for _ in run.stored(planned, run.answered(planned.pending)):
                pass
        settle_documents(results, flags.locale, overrules=not inputs)
        if inputs:
            failures = run.summarize(planned)
        exports.write(results, inputs)
    if failures:
        raise SystemExit(SOME_FAILED)
