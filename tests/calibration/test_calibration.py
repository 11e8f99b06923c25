"""`qvl quantize --calibration`, on generated models. The peers' tier runs it on real weights."""

import itertools
import json
import re
import textwrap
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest

import qvl
from qvl.calibration.allocation import Option, allocate
from qvl.calibration.budgets import parse_size
from qvl.calibration.networks import DecoderNetwork, TowerNetwork
from qvl.calibration.samples import Data
from qvl.calibration.store import Store
from qvl.files.gguf import GgufFile
from qvl.loading.loader import load_engine
from qvl.options.loading import LoadOptions
from tests.convert.test_quantize import types_in
from tests.support.families import WITH_PICTURES
from tests.support.files import merge, rewritten
from tests.support.numbers import dequantize, log_softmax, relative_error
from tests.support.ollama import write_blob

UNSEEN = topics["binary"][:500]


def divergence(got, want):
    p, q = log_softmax(want), log_softmax(got)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def logits(*files, pictures=()):
    return qvl.load(*files, precision="exact").logits(UNSEEN[:60] if pictures else UNSEEN, pictures)


@pytest.fixture
def quantize(command, tmp_path):
    """Return the paths that were written."""
    numbers = itertools.count()

    def run(source, *arguments):
        status, out, err = command("quantize", source, tmp_path / f"{next(numbers)}.gguf", *arguments)
        assert status == 0, err
        return [tmp_path / line for line in out.splitlines()]

    return run


@pytest.mark.parametrize(
    "kind", ["qwen3_vl", *(pytest.param(each, marks=pytest.mark.slow) for each in WITH_PICTURES[1:])]
)
def test_the_stages_are_the_whole_model(generated, png, kind):
    files = generated(kind)
    engine = load_engine(LoadOptions(files.model, files.mmproj, precision="exact"))
    [(_, sample)] = Data(engine, [str(png)], 64, question="Hi").samples([0])
    compute = engine.runner.decoder.compute
    decoder, tower = DecoderNetwork(GgufFile(files.model), compute), TowerNetwork(GgufFile(files.mmproj), compute)
    states = {decoder: [decoder.start(sample)] * 2, tower: [*map(tower.start, sample.views)]}
    for network in states:
        for stage in range(network.stages):
            states[network] = network.advance(stage, states[network])

    exact = qvl.load(files.model, files.mmproj, precision="exact")
    want = exact.logits("Hi", [png], last=1)[0]
    for state in states[decoder]:
        assert relative_error(decoder.outputs([state])[0][0], want) < 1e-4
    rows = sample.embeddings[sample.tokens < 0].reshape(len(sample.views), -1, sample.embeddings.shape[1])
    assert all(min(relative_error(view, each) for each in rows) < 1e-4 for view in tower.outputs(states[tower]))


@pytest.mark.parametrize(
    "kind", ["qwen3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("qwen3_moe", "qwen3_5", "qwen3_5_moe"))]
)
def test_a_calibrated_file_is_closer_and_no_larger(generated, quantize, text, tmp_path, kind):
    model = generated(kind).model
    [plain], [calibrated] = quantize(model, "Q4_K_M"), quantize(model, "Q4_K_M", "--calibration", text, "-c", 128)
    want = logits(model)
    assert divergence(logits(calibrated), want) < 0.6 * divergence(logits(plain), want)
    assert calibrated.stat().st_size <= plain.stat().st_size
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.gguf", "1.gguf", "text.txt"]


def test_bits_go_to_the_tensors_that_matter(qwen2, quantize, text, tmp_path):
    def plant(tensors):
        tensors["blk.0.ffn_down.weight"] *= 0.01  # its sublayer adds nothing, though Q4_K_M's rules favour first layers
        tensors["blk.1.ffn_down.weight"] *= 10

    source = rewritten(qwen2.model, tmp_path / "m.gguf", edit=plant)
    flags = "--calibration", text, "-c", 128, "--work-dir", tmp_path / "work"
    [file] = quantize(source, "Q4_K_M", *flags, "--tensor-type", "attn_k=q5_0")
    types = types_in(file)
    assert [types[f"blk.0.ffn_{each}.weight"] for each in ("gate", "up", "down")] == ["Q3_K"] * 3
    assert {types[f"blk.1.ffn_{each}.weight"] for each in ("gate", "up", "down")} <= {"Q5_K", "Q6_K", "Q8_0"}
    assert types["blk.1.attn_k.weight"] == "Q5_0"
    assert "IQ4_XS" not in types.values() and "IQ4_XS" in types_in(*quantize(source, "Q3_K_M", *flags)).values()
    assert types_in(*quantize(source, "Q4_K_M", *flags, "--fixed-types")) == types_in(*quantize(source, "Q4_K_M"))
    for size in (2_500_000, 4_000_000):
        assert 0.97 * size < quantize(source, "--size", size, *flags)[0].stat().st_size <= size


@pytest.mark.parametrize("kind", ["qwen3", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_a_massive_activation_does_not_spoil_the_other_columns(generated, quantize, text, tmp_path, kind):
    model = generated(kind).model
    [tilde] = qvl.load(model).tokenize("~")
    gate, up, down = (f"blk.0.ffn_{each}{'_exps' * ('moe' in kind)}.weight" for each in ("gate", "up", "down"))

    def plant(tensors):  # only the tilde has channel 0, and one hidden unit makes a massive activation of that
        tensors["token_embd.weight"][:, 0] = tensors["blk.0.attn_output.weight"][0] = 0
        tensors["token_embd.weight"][tilde, 0] = 1
        tensors[gate][..., 5, 0] = tensors[up][..., 5, 0] = 30

    def error(file):
        want, got = ({each.name: each.data for each in gguf.GGUFReader(path).tensors}[down] for path in (source, file))
        return relative_error(dequantize("Q8_0", got), want)

    source = rewritten(model, tmp_path / "m.gguf", edit=plant)
    text.write_text("~".join(textwrap.wrap(text.read_text("utf-8"), 100)), "utf-8")
    [plain], [calibrated] = quantize(source, "Q8_0"), quantize(source, "Q8_0", "--calibration", text, "-c", 128)
    assert error(calibrated) < 1.5 * error(plain)


@pytest.mark.slow
def test_experts_that_no_token_reaches(generated, quantize, command, text, tmp_path):
    def avoid_the_last_two(tensors):
        for router in (each for name, each in tensors.items() if name.endswith("ffn_gate_inp.weight")):
            router[5:10], router[10:] = -router[:5], 0  # five scores are always above zero, and four are taken

    source = rewritten(generated("qwen3_moe").model, tmp_path / "m.gguf", edit=avoid_the_last_two)
    assert command("imatrix", "-m", source, "-f", text, "-o", tmp_path / "i.gguf").status == 0
    counts = next(
        each for each in gguf.GGUFReader(tmp_path / "i.gguf").tensors if "down_exps.weight.counts" in each.name
    )
    assert counts.data[:10].all() and not counts.data[10:].any()
    want = {each.name: each.data for each in gguf.GGUFReader(source).tensors}
    for flags in (["--calibration", text, "--fixed-types"], ["--imatrix", tmp_path / "i.gguf"]):
        for each in gguf.GGUFReader(*quantize(source, "Q5_1", *flags)).tensors:
            if "_exps" in each.name:  # plain Q5_1 errs by 3.8%
                bound = 0.038 if "down" in each.name else 0.06
                assert relative_error(dequantize("Q5_1", each.data[10:]), want[each.name][10:]) < bound


def with_outliers(tensors):
    """Make some channels of every block's norms 300 times as large, and their weights as much smaller."""
    for name, tensor in tensors.items():
        if ".ln1." in name or ".ln2." in name:
            tensor[::32] *= 300
        elif name.endswith(
            tuple(f"{each}.weight" for each in ("attn_q", "attn_k", "attn_v", "attn_qkv", "ffn_up", "ffn_gate"))
        ):
            tensor[:, ::32] /= 300


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen25", "qwen3_vl", "internvl", "fused"])
def test_a_tower_keeps_the_small_weights_of_large_channels(generated, qwen25, quantize, pages, png, tmp_path, kind):
    def edit(tensors):
        with_outliers(tensors)
        if kind == "fused":
            merge(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")

    files = qwen25 if kind in ("qwen25", "fused") else generated(kind)
    mmproj = rewritten(files.mmproj, tmp_path / "outliers.gguf", edit=edit)
    flags = "F32", "--mmproj", mmproj, "--mmproj-type", "Q8_0"
    want = logits(files.model, files.mmproj, pictures=[png])
    plain, calibrated, without_outliers = (
        relative_error(logits(*each, pictures=[png]), want)
        for each in (
            quantize(files.model, *flags),
            quantize(files.model, *flags, "--calibration", pages),
            (files.model, *quantize(files.mmproj, "Q8_0")),
        )
    )
    assert calibrated < min(0.25 * plain, without_outliers)


@pytest.mark.slow
def test_both_files_share_a_size_on_pictures_rows_and_text(qwen3, quantize, pages, png, text, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"image": png.name, "prompt": "Hi", "answer": "It is a thing."}))
    plain = quantize(qwen3.model, "Q4_K_M", "--mmproj", qwen3.mmproj, "--mmproj-type", "Q4_K_M")
    size = sum(path.stat().st_size for path in plain)
    data = [each for path in (pages, tmp_path / "rows.jsonl", text) for each in ("--calibration", path)]
    files = quantize(qwen3.model, "--size", size, "--mmproj", qwen3.mmproj, *data, "-c", 128)
    assert [path.name for path in files] == ["1.gguf", "mmproj-1.gguf"]
    assert 0.97 * size < sum(path.stat().st_size for path in files) <= size
    want = logits(qwen3.model, qwen3.mmproj, pictures=[png])
    assert divergence(logits(*files, pictures=[png]), want) < 0.7 * divergence(logits(*plain, pictures=[png]), want)


@pytest.mark.slow
def test_a_tower_inside_the_model_s_file(generated, quantize, pages, png, tmp_path):
    blob = write_blob(generated("qwen3_5"), tmp_path / "blob")
    want = logits(blob, pictures=[png])
    plain, calibrated = (
        logits(*quantize(blob, "Q4_K_M", *flags), pictures=[png]) for flags in ([], ["--calibration", pages])
    )
    assert divergence(calibrated, want) < divergence(plain, want)


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_gives_the_same_files(qwen2, command, pages, tmp_path, monkeypatch):
    def run(name):
        flags = "--mmproj", qwen2.mmproj, "--size", "9M", "--calibration", pages, "-p", "Hi"
        return command("quantize", qwen2.model, tmp_path / name, *flags)

    store, writes = Store.__setitem__, itertools.count(1)

    def killing(*arguments):
        store(*arguments)
        if next(writes) % 13 == 0:
            raise KeyboardInterrupt

    assert run("whole.gguf").status == 0
    (tmp_path / ".killed.gguf.123.part").touch()  # as a kill during the last write leaves it
    monkeypatch.setattr(Store, "__setitem__", killing)
    kills = [*itertools.takewhile(lambda each: each.status == 130, (run("killed.gguf") for _ in range(30)))]
    assert 5 < len(kills) < 30 and "going on" in kills[1].err and not (tmp_path / "killed.gguf.calibration").exists()
    assert not [*tmp_path.glob(".*")]
    for prefix in ("", "mmproj-"):
        assert (tmp_path / f"{prefix}killed.gguf").read_bytes() == (tmp_path / f"{prefix}whole.gguf").read_bytes()


@pytest.mark.slow
def test_what_calibration_does_not_reach_keeps_its_bits(omni, quantize, pages, text):
    flags = (
        "--size",
        "14M",
        "--mmproj",
        omni.mmproj,
        "--chunks",
        1,
        "-p",
        "Hi",
        "--tensor-type",
        r"v\.blk\.0\.attn_q=f16",
    )
    flags += "--override-kv", f"general.description=str:{'x' * 200_000}"
    for data in (pages, text):
        files = quantize(omni.model, *flags, "--calibration", data)
        types = types_in(files[1])
        assert (types["a.blk.0.attn_q.weight"], types["v.blk.0.attn_q.weight"]) == ("Q8_0", "F16")
        assert sum(path.stat().st_size for path in files) <= 14e6


def test_data_as_users_save_it(qwen2, command, text, pages, tmp_path):
    def plan(data, *flags):
        flags = *(flags or ["Q4_0"]), "--mmproj", qwen2.mmproj
        outcome = command("quantize", qwen2.model, "x.gguf", *flags, "--calibration", data, "-c", 128, "--dry-run")
        return "".join(re.findall(r"It runs.*|error.*", outcome.out + outcome.err))

    words, want = text.read_text("utf-8"), plan(text)
    assert "16 samples" in want
    for name, content in {
        "a.txt": f"%PDF- {words}",
        "b": f"caffeine {words}",
        "c.JSONL": json.dumps({"text": words}),
    }.items():
        (tmp_path / name).write_text(content, "utf-16")
        assert plan(tmp_path / name) == want
    (tmp_path / "rows.json").write_text(json.dumps({"image": "pages/0.png", "prompt": "Hi", "answer": "A thing."}))
    assert "1 samples" in plan(tmp_path / "rows.json")
    want = plan(pages)
    (pages / "clip.mp4").touch()
    assert plan(pages) == plan(pages, "BF16", "--tensor-type", "ffn=q4_k") == want and "3 samples" in want
    (tmp_path / "texts").mkdir()
    assert "or one file of text" in plan(tmp_path / "texts")


def test_stored_work_serves_only_the_same_model_and_data(qwen2, command, text, tmp_path):
    flags = tmp_path / "q.gguf", "Q8_0", "--calibration", text, "--chunks", 1, "-c", 16, "--work-dir", tmp_path / "work"
    resumed = []
    for change in ("", "", "Other words. " * 400):
        text.write_text(change or text.read_text("utf-8"), "utf-8")
        resumed.append("going on" in command("quantize", qwen2.model, *flags).err)
    other = rewritten(qwen2.model, tmp_path / "m.gguf", edit=lambda tensors: tensors["blk.2.ffn_up.weight"].put(999, 1))
    assert [*resumed, "going on" in command("quantize", other, *flags).err] == [False, True, False, False]


def test_a_dry_run_and_bad_input_write_nothing(qwen2, command, text, pages, tmp_path):
    def said(*arguments, status=1, source=qwen2.model):
        before = sorted(tmp_path.rglob("*"))
        outcome = command("quantize", source, tmp_path / "q.gguf", *arguments)
        assert outcome.status == status and sorted(tmp_path.rglob("*")) == before
        return outcome.out + outcome.err

    plan = said("--size", "9M", "--mmproj", qwen2.mmproj, "--calibration", pages, "--dry-run", status=0)
    assert "mmproj-q.gguf: " in plan and "within 8.6 MiB" in plan and "3 samples" in plan and "Expect about" in plan
    assert "smallest types take 2.0 MiB" in said("--size", "1M", "--calibration", text)
    assert "with its unit" in said("--size", "1.2", "--calibration", text)
    assert "needs --calibration" in said("--size", "1G")
    assert "do not go together" in said("Q4_0", "--size", "1G", "--calibration", text)
    assert "no file or folder" in said("Q4_0", "--calibration", tmp_path / "absent")
    assert "too few for a chunk" in said("Q4_0", "--calibration", text, "-c", 4096)
    assert "nothing to improve" in said("F16", "--calibration", text)
    assert "give its model as IN" in said("Q8_0", "--calibration", pages, source=qwen2.mmproj)
    (pages / "cut.png").write_bytes((pages / "0.png").read_bytes()[:400])
    assert "cut.png" in said("Q4_0", "--mmproj", qwen2.mmproj, "--calibration", pages)


@pytest.mark.parametrize(
    ("text", "size"), [("1.2G", 12e8), ("1,2 GB", 12e8), ("800m", 8e8), ("1.5GiB", 1.5 * 2**30), ("2500000", 25e5)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_the_allocation_is_close_to_the_best():
    rng = np.random.default_rng(0)
    for _ in range(20):
        scales = zip("abcdefg", rng.integers(1, 4, 7), rng.lognormal(0, 1, 7), strict=True)
        options = {name: [Option(n * bits, cost * 4.0**-bits, bits) for bits in (3, 4, 5)] for name, n, cost in scales}
        budget = sum(each[1].size for each in options.values())
        chosen = [options[name][bits - 3] for name, bits in allocate(options, budget).items()]
        fitting = (each for each in itertools.product(*options.values()) if sum(one.size for one in each) <= budget)
        best = min(sum(one.cost for one in each) for each in fitting)
        assert sum(each.size for each in chosen) <= budget and sum(each.cost for each in chosen) < 1.15 * best
