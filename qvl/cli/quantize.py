"""`qvl quantize`: rewrite a model or a projector in smaller tensor types, with or without calibration."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qvl.cli.calibration_flags import data_arguments
from qvl.cli.quantize_flags import build_parser, metadata_overrides, pruned_layers, read_flags, with_overrides
from qvl.errors import QvlError
from qvl.files.plain import check_disk, exists, remove_leftovers, user_path
from qvl.system.notices import note
from qvl.system.progress import readable_size

if TYPE_CHECKING:
    from qvl.calibration.run import Calibration
    from qvl.convert.mixes import Mix
    from qvl.convert.quantize import Output


def _copies(flags: argparse.Namespace, type_name: str) -> list["Output"]:
    """Open the model and any mmproj, and plan a copy of each."""
    from qvl.convert.quantize import Output, pruned
    from qvl.files.gguf import GgufFile
    from qvl.loading.sources import HubOptions, find_model
    from qvl.models.normalize import ollama

    source = GgufFile(find_model(flags.source, HubOptions(with_projector=False, unquantized=True)).model)
    beside = user_path(flags.source).parent if exists(flags.source) else Path()
    target = user_path(flags.target) if flags.target else beside / f"ggml-model-{type_name}.gguf"
    if layers := pruned_layers(flags.prune_layers):
        source = pruned(source, layers)
    outputs = [Output.copy_of(source, target).with_keys(metadata_overrides(flags.override_kv))]
    if source.is_projector and (flags.calibration or flags.mmproj):
        raise source.error("this is a projector; give its model as IN, and this as --mmproj with --mmproj-type")
    if flags.mmproj:
        found = find_model(flags.mmproj, HubOptions(unquantized=True))
        projector = GgufFile(found.projector or found.model)
        if ollama.has_tower(source) or not projector.is_projector:
            raise QvlError("--mmproj takes a projector's file, for a model that has no tower inside; check both")
        outputs.append(Output.copy_of(projector, target.with_name(f"mmproj-{target.name}")))
    for output in () if flags.allow_requantize or type_name == "COPY" else outputs:
        output.check_unquantized()
    return [replace(output, keeps_split=flags.keep_split) for output in outputs]


def _mixes(flags: argparse.Namespace, mix: "Mix", outputs: Sequence["Output"]) -> list["Mix"]:
    """Return the mix of each output, with the user's overrides."""
    from qvl.convert.mixes import mix_named, tower_mix

    mix = with_overrides(mix, flags, [each.source for each in outputs])
    return [mix, mix.changed_to(mix_named(flags.mmproj_type).name) if flags.mmproj_type else tower_mix(mix)][
        : len(outputs)
    ]


def _with_imatrix(flags: argparse.Namespace, outputs: Sequence["Output"]) -> list["Output"]:
    from qvl.convert.imatrix import read_imatrix
    from qvl.convert.quantize import without_layers

    imatrix = read_imatrix(path := user_path(flags.imatrix))
    imatrix.entries = {
        name: entry
        for name, entry in imatrix.entries.items()
        if any(part in name for part in flags.include_weights or [""])
        and not any(part in name for part in flags.exclude_weights)
    }
    imatrix.entries = without_layers(imatrix.entries, pruned_layers(flags.prune_layers))
    if not any(name in output.source for output in outputs for name in imatrix.entries):
        raise QvlError(f"{path} has no entry for any tensor of {flags.source}; give this model's importance matrix")
    return [output.with_imatrix(imatrix, path) for output in outputs]


def _calibration(flags: argparse.Namespace, outputs: list["Output"], mixes: list["Mix"], threads: int) -> "Calibration":
    """Load the model and check the data, and share out the bytes."""
    from qvl.calibration.budgets import parse_size, reached, share_out
    from qvl.calibration.run import Calibration
    from qvl.calibration.samples import Data
    from qvl.convert.mixes import is_quantized
    from qvl.loading.loader import load_engine
    from qvl.loading.sources import HubOptions, find_model
    from qvl.options.loading import LoadOptions

    size = parse_size(flags.size) if flags.size else None
    # Without --mmproj, pictures go through the projector that the model comes with, which is not written.
    found = None if flags.mmproj else find_model(flags.source, HubOptions(unquantized=True))
    files = outputs[0].source.path, found.projector if found else outputs[1].source.path
    options = LoadOptions(*files, threads=threads, image_max_tokens=flags.image_max_tokens, cache_ram=0, parallel=8)
    needs_answers = any(is_quantized(each.choice.stored) for each in reached(outputs[0], has_pictures=False))
    data = Data(load_engine(options), **data_arguments(flags, flags.calibration, None), needs_answers=needs_answers)
    outputs = [each.with_keys({"qvl.calibration.datasets": data.names}) for each in outputs]
    if flags.mmproj and not data.has_pictures:
        note("a text never reaches the projector, so that is rounded plainly; add a --calibration with pictures")
    outputs, budgets = share_out(outputs, mixes, size, 1 if flags.mmproj_type else len(outputs), data.has_pictures)
    return Calibration(outputs, [] if flags.fixed_types else budgets, data, threads)


def _print_plan(outputs: Sequence["Output"]) -> None:
    for output in outputs:
        print(f"{output.target}: {output.plan.summary()}")


def _print_forecast(calibration: "Calibration", folder: Path) -> None:
    from qvl.calibration import forecast

    _print_plan(calibration.outputs)
    if names := calibration.open_names:
        fixed = sum(
            each.size for output in calibration.outputs for each in output.plan.tensors if each.name not in names
        )
        total = readable_size(fixed + sum(each.size for each in calibration.budgets))
        print(f"Calibration then chooses the types of {len(names)} tensors anew, within {total} in all.")
    sizes = calibration.data.sizes
    print(f"It runs {len(sizes)} samples, of up to {sum(size.tokens for size in sizes):,} tokens in all.")
    minutes = max(1, round(forecast.seconds(calibration) / 60))
    space = readable_size(forecast.disk_bytes(calibration))
    print(f"Expect about {minutes:,} min on {calibration.threads} threads, and {space} of work in {folder}.")


def _calibrate_and_write(calibration: "Calibration", folder: Path, keeps_work: bool) -> None:
    from qvl.calibration import forecast
    from qvl.calibration.store import opened_store, remove_stores

    with opened_store(folder, calibration.key()) as store:
        for path in (path for output in calibration.outputs for path in output.files()):
            remove_leftovers(path)
        needed = forecast.disk_bytes(calibration) - sum(each.stat().st_size for each in store.folder.iterdir())
        check_disk(store.folder, needed, "free some space, or give --work-dir on another disk")
        _write(calibration.run(store), calibration.threads)
    if not keeps_work:
        remove_stores(folder)


def _write(outputs: Sequence["Output"], threads: int) -> None:
    from qvl.convert.writer import write_files

    write_files(files := {path: plan for output in outputs for path, plan in output.files().items()}, threads)
    print(*files, sep="\n")


def main(arguments: Sequence[str]) -> None:
    flags = read_flags(build_parser(), arguments)
    data_arguments(flags, flags.calibration, None)

    from qvl.convert.mixes import mix_named
    from qvl.convert.quantize import check_targets
    from qvl.convert.writer import check_room
    from qvl.loading.checks import checked_threads

    # With --size, the mix is settled later.
    mix = None if (flags.type or "").upper() == "COPY" else mix_named(flags.type or "Q4_K_M")
    if not mix and (flags.calibration or flags.imatrix):
        raise QvlError("COPY rounds nothing, so it has no use for --calibration or --imatrix; give another TYPE")
    threads = checked_threads(flags.threads)
    outputs = _copies(flags, mix.name if mix else "COPY")
    mixes = _mixes(flags, mix, outputs) if mix else []
    outputs = [output.in_mix(each) for output, each in zip(outputs, mixes, strict=False)] or outputs
    outputs = _with_imatrix(flags, outputs) if flags.imatrix else outputs
    target = outputs[0].target
    folder = user_path(flags.work_dir) if flags.work_dir else target.with_name(f"{target.name}.calibration")
    try:
        check_targets(outputs, [user_path(name) for name in (*flags.calibration, flags.imatrix) if name])
        calibration = _calibration(flags, outputs, mixes, threads) if flags.calibration else None
        if calibration and flags.dry_run:
            _print_forecast(calibration, folder)
        elif calibration:
            check_room({output.target: output.plan for output in calibration.outputs})
            _calibrate_and_write(calibration, folder, keeps_work=bool(flags.work_dir))
        elif flags.dry_run:
            _print_plan(outputs)
        else:
            _write(outputs, threads)
    except BrokenPipeError:
        raise
    except OSError as error:
        place = folder if flags.calibration and str(error.filename).startswith(str(folder)) else target
        raise QvlError(
            f"cannot write {place}: {error.strerror or error}; check the folder and its free space"
        ) from None
