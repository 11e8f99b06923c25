"""The folder in which a calibration keeps each finished step, so that it resumes after a kill."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias
from urllib.parse import quote

import filelock
import numpy as np
import safetensors
import safetensors.numpy

from qvl.errors import QvlError
from qvl.files.plain import replacing

Arrays: TypeAlias = Mapping[str, np.ndarray]
_RUN_NAME = re.compile(r"qvl-[0-9a-f]{16}")


class Store:
    """Named sets of arrays on disk. Each is written whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, name: str) -> Path:
        return self.folder / f"{quote(name, safe='')}.safetensors"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> Arrays:
        try:
            return safetensors.numpy.load_file(self._path(name))
        except safetensors.SafetensorError:
            raise QvlError(f"{self._path(name)} is damaged; delete its folder, and give the command again") from None

    def __setitem__(self, name: str, arrays: Arrays) -> None:
        with replacing(self._path(name)) as temporary:
            try:
                safetensors.numpy.save_file(
                    {key: np.asarray(each, order="C") for key, each in arrays.items()}, temporary
                )
            except safetensors.SafetensorError as error:
                raise QvlError(f"cannot write to {self.folder} ({error}); free some space, and go on") from None

    def kept(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        """Return the arrays under this name, making and storing them if no earlier run has."""
        if name in self:
            return self[name]
        self[name] = arrays = make()
        return arrays


@contextlib.contextmanager
def opened_store(folder: Path, key: str) -> Iterator[Store]:
    """Open and lock the store of the run with this `key`. Runs on other inputs have subfolders of their own."""
    own = folder / f"qvl-{key}"
    own.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(own / "lock", timeout=0):
            for leftover in own.glob(".*"):  # from a run that was killed
                leftover.unlink()
            yield Store(own)
    except filelock.Timeout:
        raise QvlError(f"another calibration is using {folder}; wait for it to end") from None


def remove_stores(folder: Path) -> None:
    """Delete the stores in a folder that no run is using, and the folder too if it holds nothing else."""
    for each in folder.iterdir():
        if _RUN_NAME.fullmatch(each.name):
            with contextlib.suppress(filelock.Timeout):
                with filelock.FileLock(each / "lock", timeout=0):
                    pass  # Windows cannot delete a lock that is held
                shutil.rmtree(each, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
