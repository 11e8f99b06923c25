"""Running a batch on a Ray cluster. Ray Data places the work, and repeats what a lost worker had not delivered."""

import contextlib
import json
import logging
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from qvl.batch.answering import answered_rows
from qvl.batch.items import Input, Item
from qvl.batch.job import Job, describe_files
from qvl.batch.results import Row
from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.loading.loader import load_engine
from qvl.options.loading import LoadOptions

log = logging.getLogger("qvl")


class Reader:
    """A Ray actor that loads one engine, and turns batches of items into rows.

    Items and rows travel as JSON, which Arrow leaves as it is. A string in a row's place is an error message that ends
    the run: Ray would wrap an exception in pages of its own text.
    """

    def __init__(self, job: Job, folder: Path) -> None:
        self._job = job
        self._folder = folder
        self._engine: Engine | None = None

    def _load(self) -> Engine:
        """Load the engine from the driver's working folder, and check that this node has the same model files."""
        with contextlib.suppress(OSError):  # a node may lack the folder, which absolute paths do not need
            os.chdir(self._folder)
        engine = load_engine(LoadOptions(**self._job.loading))
        if any(self._job.run[key] != value for key, value in describe_files(engine).items()):
            raise QvlError("its model or projector is another file than this machine's; copy the same files to it")
        return engine

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        listed = map(json.loads, batch["item"])
        items = [Item(Input(name, tuple(files), *more), *rest) for (name, files, *more), *rest in listed]
        try:
            self._engine = self._engine or self._load()
            return {"row": [*map(json.dumps, answered_rows(self._engine, self._job, items))]}
        except QvlError as error:
            return {"row": [json.dumps(str(error))]}


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Connect to Ray and yield the `ray` module. Ray's errors become `QvlError`s."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray Data's own way of starting actors makes Ray's backend log an error.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    import ray

    try:
        ray.init(address or None, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise QvlError(f"cannot reach Ray at {address or 'its default address'}: {error}; check --ray") from None
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield ray
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise QvlError(f"Ray failed: {cause}; is qvl installed on every node? The same command goes on") from None
    finally:
        ray.shutdown()


def rows_from_ray(address: str, job: Job, items: Sequence[Item], parallel: int) -> Generator[Row, None, None]:
    """Yield the same rows as `answered_rows`, from engines on a Ray cluster.

    Unless the job sets its threads, each engine gets as many as the smallest node has CPUs.
    """
    with _connected(address) as ray:
        cpus = [count for node in ray.nodes() if node["Alive"] and (count := int(node["Resources"].get("CPU", 0)))]
        threads = max(job.loading["threads"] or 0, 0) or min(cpus, default=1)
        if not (engines := min(len(items), sum(count // threads for count in cpus))):
            raise QvlError(f"no node of the cluster has {threads} CPUs; add a node, or lower --threads")
        log.info("on Ray: %d engines of %d threads", engines, threads)
        block_size = min(parallel, -(-len(items) // engines))
        blocks = -(-len(items) // block_size)
        dataset = ray.data.from_items([json.dumps(each) for each in items], override_num_blocks=blocks)
        rows = dataset.map_batches(
            Reader,
            batch_size=None,
            fn_constructor_args=(job._replace(loading=job.loading | {"threads": threads}), Path.cwd()),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=engines, initial_size=engines),
            num_cpus=threads,
        )
        for batch in rows.iter_batches(batch_size=None, prefetch_batches=0):
            for row in map(json.loads, batch["row"]):
                if isinstance(row, str):
                    raise QvlError(f"a node of the cluster cannot go on: {row}")
                yield row
