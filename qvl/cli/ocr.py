"""`qvl ocr`: read scans and PDFs into Markdown, JSON and searchable PDFs."""

from collections.abc import Sequence

from qvl.cli.answers import add_sampling_flags, answer_options
from qvl.cli.model_flags import add_model_flags, model_arguments
from qvl.cli.parser import Parser
from qvl.cli.prompts import add_prompt_flags, read_wording
from qvl.cli.run_flags import SOME_FAILED, add_run_flags, check_run_flags
from qvl.errors import QvlError
from qvl.files.plain import user_path
from qvl.ocr.extra import check_installed
from qvl.options.loading import LoadOptions
from qvl.options.settings import Settings

DESCRIPTION = """Read scans and PDFs into Markdown, JSON, tables and searchable PDFs. The same command resumes.
The model's preset supplies the prompt, the resolution and the sampling, and flags override it.

  qvl ocr scans -o out -hf ibm-granite/granite-docling-258M
  qvl ocr book.pdf -o out --format md,json,pdf -m model.gguf --mmproj mmproj.gguf"""
# Pages share no picture. The prefix cache is for a page whose way up is in doubt, which is then encoded once for each.
# A batch of 8 keeps the kernels nearly as busy as a larger one, and the first documents come sooner.
DEFAULTS = {"cache_ram": 256, "vision_cache_ram": 0, "parallel": 8}


def build_parser() -> Parser:
    parser = Parser("qvl ocr", DESCRIPTION, "qvl ocr INPUTS -o FOLDER (-m FILE --mmproj FILE | -hf OWNER/REPO)")
    add = add_run_flags(parser, "FOLDER", "where the documents go, in the inputs' structure")
    add("--format", action="append", metavar="LIST", help="any of md, txt, json, docling, csv and pdf (default: md)")
    add(
        "--reader",
        metavar="NAME",
        help="the preset: lightonocr, ovisocr, xiaomi, mineru, olmocr, docling, qwen3, qwen2.5 or markdown "
        "(default: the model's)",
    )
    add(
        "--rotate",
        choices=("auto", "0", "90", "180", "270"),
        default="auto",
        help="degrees clockwise by which to turn every page (default: as each needs)",
    )
    add(
        "--text-layer",
        choices=("auto", "off"),
        default="auto",
        help="take the letters from a PDF's own text where that is sound (the default), or keep the model's",
    )
    add_model_flags(parser)
    add_prompt_flags(parser)
    add_sampling_flags(parser, "answer", "the most tokens for a page (default: the preset's)")
    parser.set_defaults(stop=[], loop_guard=None)
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)
    check_run_flags(flags)
    if not flags.inputs:
        raise QvlError("give the folders, files or manifests to read, as in `qvl ocr scans -o out ...`")
    check_installed()

    from qvl.loading.loader import load_engine
    from qvl.ocr.run import Ocr, checked_formats

    wording = read_wording(flags)
    options = answer_options(flags)
    Settings().updated(options)  # validates them before the model is loaded
    loading = model_arguments(flags)
    ocr = Ocr(
        flags.inputs,
        user_path(flags.output),
        checked_formats(",".join(flags.format or ["md"])),
        wording,
        options,
        flags.pages,
        flags.reader,
        "auto" if flags.rotate == "auto" else int(flags.rotate),
        flags.retry_failed,
        flags.limit,
        flags.ray,
        flags.text_layer,
    )
    loading |= {key: each for key, each in DEFAULTS.items() if loading[key] is None}
    engine = load_engine(LoadOptions(**loading))
    if flags.dry_run:
        print(ocr.forecast(engine))
        return
    with ocr.read(engine) as (problems, _):
        if problems:
            raise SystemExit(SOME_FAILED)
