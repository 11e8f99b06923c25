"""The run behind `qvl ocr` and `Model.ocr`: a batch with a reader's preset, whose rows become documents."""

import contextlib
import functools
import logging
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qvl.batch.exports import check_folder
from qvl.batch.inputs import OUTPUT_MARK, list_inputs
from qvl.batch.items import Input, head_of
from qvl.batch.job import describe_files, new_job
from qvl.batch.results import Results, locked_results
from qvl.batch.run import Run
from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.inputs.wording import Wording
from qvl.media.formats import format_of
from qvl.ocr.documents import FORMATS
from qvl.ocr.folder import RESULTS, OutputFolder
from qvl.ocr.pages import Document
from qvl.ocr.readers import READERS, reader_for
from qvl.ocr.reading import read_page
from qvl.ocr.screening import Screening
from qvl.options.settings import CONSTRAINTS
from qvl.system.notices import note, warn

log = logging.getLogger("qvl")

ROTATIONS = ("auto", 0, 90, 180, 270)
_OTHER_SPELLINGS = {"markdown": "md", "text": "txt", "docling.json": "docling", "docling-json": "docling"}


def checked_formats(formats: str | Sequence[str]) -> list[str]:
    """Return the formats in a list, or in a string with commas."""
    listed = formats.replace(",", " ").replace(";", " ").split() if isinstance(formats, str) else formats
    names = {_OTHER_SPELLINGS.get(name := str(each).lower().strip(". "), name) for each in listed}
    if not names or names - {*FORMATS}:
        raise QvlError(f"the formats are {formats!r}; choose among {','.join(FORMATS)}")
    return [each for each in FORMATS if each in names]


def _documents_among(listed: Sequence[Input], pages: str | None) -> list[Input]:
    """Return one input for each picture or PDF. A manifest's row of several files becomes a folder of documents."""
    inputs = []
    for given in listed:
        for file in given.files:
            if format_of(head_of(file)) == "recording":
                warn(f"{file} is skipped, as video or sound")
            else:
                id = given.id if len(given.files) == 1 else f"{given.id}/{given.files.index(file) + 1}"
                inputs.append(given._replace(id=id, files=(file,), pages=given.pages or pages))
    if not inputs:
        raise QvlError("there is no picture or PDF among the inputs; give scans, or folders of them")
    return [*dict.fromkeys(inputs)]


@dataclass
class Ocr:
    """What to read, how, and where to write it. Creating one checks all that needs no model, and lists the inputs."""

    arguments: Sequence[str]  # folders, files, patterns and manifests
    output: Path
    formats: Sequence[str]
    wording: Wording  # a missing question is the preset's
    options: Mapping[str, Any]  # generation settings; None is the preset's
    pages: str | None = None
    reader: str | None = None
    rotate: str | int = "auto"
    retry_failed: bool = False
    limit: int | None = None
    ray: str | None = None
    text_layer: str = "auto"
    inputs: list[Input] = field(init=False)

    def __post_init__(self) -> None:
        if self.rotate not in ROTATIONS:
            raise QvlError(f"rotate is {self.rotate!r}; give 'auto', or 0, 90, 180 or 270 degrees clockwise")
        if self.text_layer not in ("auto", "off"):
            raise QvlError(f"text_layer is {self.text_layer!r}; give 'auto', or 'off' for the model's own words")
        if any(self.options.get(name) is not None for name in CONSTRAINTS):
            raise QvlError("whole pages follow no schema, pattern or choices; for fields, use `qvl batch --fields`")
        check_folder(self.output)
        self.inputs = _documents_among(list_inputs(self.arguments, [self.output]), self.pages)

    def _run(self, engine: Engine, results: Results) -> Run:
        """Build the job from the model's preset. Anything that would fail for every page fails here, once."""
        engine.check_medium("image", self.inputs[0].id)
        name = reader_for(engine, self.reader)
        reader = READERS[name]
        log.info("reading with the preset %s%s", name, "; --reader chooses another" * (not self.reader))
        if tokens := engine.info.budget.max_tokens:
            note(f"pages are read in at most {tokens} tokens; a model invents what it cannot make out")
        wording = self.wording
        if wording.question is None:
            wording = wording._replace(question=reader.prompt, system=wording.system or reader.system)
        options = {**reader.settings, **{key: value for key, value in self.options.items() if value is not None}}
        recorded: dict[str, Any] = describe_files(engine) | {"reader": name, "rotate": self.rotate}
        recorded |= {"text_layer": "off"} if self.text_layer == "off" else {}
        task = functools.partial(read_page, reseed=secrets.randbits(32) if self.retry_failed else 0)
        job = new_job(engine, results, wording, options, task, self.retry_failed, "page", **recorded)
        return Run(engine, job, results, self.ray, strict=True)

    def forecast(self, engine: Engine) -> str:
        """Return the report of a dry run."""
        run = self._run(engine, Results(self.output / RESULTS, read_only=True))
        planned = run.plan(self.inputs, self.retry_failed, self.limit)
        return run.forecast(planned, Screening(run, planned.pending).for_the_model)

    @contextlib.contextmanager
    def read(self, engine: Engine) -> Iterator[tuple[int, Iterator[Document]]]:
        """Read the pending pages, and write each document as soon as it has all of them.

        Then give the number of pages and files that are incomplete, and the documents, which are built on demand.
        """
        self.output.mkdir(parents=True, exist_ok=True)
        (self.output / OUTPUT_MARK).touch()
        with locked_results(self.output / RESULTS) as results:
            run = self._run(engine, results)
            folder = OutputFolder(self.output, self.formats, results)  # before the plan renames the rows of moved files
            planned = run.plan(self.inputs, self.retry_failed, self.limit)
            folder.assign_names(self.arguments, self.inputs)
            by_id = {each.id: each for each in self.inputs}
            left = Counter(each.input.id for each in planned.pending)
            for row in run.stored(planned, Screening(run, planned.pending).rows()):
                left[row["id"]] -= 1
                if not left[row["id"]] and results.is_flushed:
                    folder.write(by_id[row["id"]])
            for given in self.inputs:
                folder.write(given)
            problems = run.summarize(planned) + len(folder.failed)
            yield problems, (folder.document(each) for each in self.inputs if each.id in results.entries)
