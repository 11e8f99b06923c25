import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

import qvl
from qvl_kernels import FORMATS
from tests.support.checkpoints import IDS, converted, picture
from tests.support.command import COMMAND, run_qvl
from tests.support.files import rewritten


def bias_flags(biases):
    return [flag for token, bias in biases.items() for flag in ("-l", f"{token}+{bias}")]


LETTERS = {IDS[letter]: 30 for letter in "bcdfgjklm"}
BIASES = bias_flags(LETTERS)
SHORT = ["--temp", 0, "-n", 12, *BIASES]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal and signals")


def answer(files, prompt, images=(), **options):
    options = {"temperature": 0, "max_tokens": 12, "logit_bias": LETTERS} | options
    return qvl.load(files.model, files.mmproj).generate(prompt, images, **options).text + "\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "prompt", "images", "notes"),
    [
        (
            "-m M --mmproj P --ctx-size 16000 -n 16000 --n_gpu_layers 9999 "
            '-p "Describe." -p "Analyze the image." --image x.png --image x.png',
            "Analyze the image.",
            ["x.png", "x.png"],
            ["only the last", "no effect here: --n-gpu-layers"],
        ),
        (
            '-m m-00001-of-00002.gguf --mmproj P -p "Describe this image." --image x.jpg --threads 24',
            "Describe this image.",
            ["x.jpg"],
            [],
        ),
        (
            """-m M --mmproj P --image x.png --temp 0.1 -p "Décrit l'image en détail" -t 16 -ngl 32""",
            "Décrit l'image en détail",
            ["x.png"],
            ["-ngl"],
        ),
    ],
)
def test_lines_as_people_have_typed_them(qwen2, png, tmp_path, monkeypatch, line, prompt, images, notes):
    monkeypatch.chdir(tmp_path)
    shutil.copy(qwen2.model, "M")
    shutil.copy(qwen2.mmproj, "P")
    rewritten(qwen2.model, tmp_path / "m.gguf", split_max_tensors=20)
    picture(100, 75).save("x.jpg")
    biases = LETTERS | {IDS["<|im_end|>"]: 20}  # with the penalty, this ends a random model's answer
    status, out, err = run_qvl(*shlex.split(line), "-s", 1, "--frequency-penalty", 3, *bias_flags(biases))
    assert status == 0, err
    options = {"seed": 1, "frequency_penalty": 3, "max_tokens": None, "logit_bias": biases}
    assert out == answer(qwen2, prompt, images, temperature=0.1 if "--temp" in line else None, **options) != "\n"
    assert all(note in err for note in notes), err


def test_every_way_to_give_a_prompt(command, qwen2, png, tmp_path):
    want = answer(qwen2, "-two\nlines", [png])
    (tmp_path / "prompt.txt").write_text("-two\r\nlines\r\n", "utf-16", newline="")
    flags = [*qwen2.flags, "--image", png, *SHORT]
    assert command(*flags, "-p", r"-two\nlines").out == want
    assert command(*flags, "--prompt=-two\nlines").out == want
    assert command(*flags, "-f", tmp_path / "prompt.txt").out == want
    assert run_qvl(*flags, stdin=b"-two\nlines\n").out == want
    assert command(*flags, "-p", "").out == answer(qwen2, "", [png])


def test_commas_separate_pictures_unless_they_are_in_a_name(command, qwen2, png, tmp_path):
    other = tmp_path / "a, b.png"
    picture(56, 84).save(other)
    assert command(*qwen2.flags, "--image", f"{png},{png}", "--image", other, "-p", "Hi", *SHORT).out == answer(
        qwen2, "Hi", [png, png, other]
    )


def test_patterns_that_the_shell_did_not_expand(command, qwen2, tmp_path):
    (folder := tmp_path / "[new]").mkdir()
    pages = [folder / name for name in ("page2.png", "page10.png")]
    for seed, page in enumerate(pages):
        picture(56, 84, seed).save(page)
    want = answer(qwen2, "Hi", pages)
    assert want != answer(qwen2, "Hi", pages[::-1])
    for given in (folder / "*.png", f"{folder / 'page?.png'},{folder / 'page??.png'}"):
        assert command(*qwen2.flags, "--image", given, "-p", "Hi", *SHORT).out == want
    done = command(*qwen2.flags, "--image", folder / "*.jpg", "-p", "Hi")
    assert done.status == 1 and "*.jpg" in done.err


def test_errors_are_utf_8_whatever_the_code_page():
    assert "发票.gguf" in run_qvl("inspect", "发票.gguf", PYTHONIOENCODING="cp1252").err


def test_awkward_values(command, qwen2, png):
    flags = [*qwen2.flags, "--print-prompt"]
    assert "user\n--<|im_end|>" in command(*flags, "-p", "--").out
    assert command(*flags, "-p", "", "--image", f"{png}," * 100).out.count("<|image_pad|>") == 100
    png.with_suffix(".txt").touch()
    assert "x.txt is empty" in command(*flags, "-f", png.with_suffix(".txt")).err
    assert "is a URL" in command(*flags, "-p", "", "--image", "https://example.com/a.png").err
    assert "no picture was given" in command(*flags, "-p", "<__media__>").err
    assert "piped input is not read" in run_qvl(*flags, "-p", "Hi", stdin=b"a document").err


def test_sampling_flags_reach_the_sampler(command, qwen2):
    options = {
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.01,
        "repeat_penalty": 1.02,
        "repeat_last_n": 5,
        "presence_penalty": 0.1,
        "seed": 5,
        "temperature": 2,
    }
    flags = [each for name, value in options.items() for each in (f"--{name}", value)]
    assert command(*qwen2.flags, "-p", "Hi", *SHORT, *flags).out == answer(qwen2, "Hi", **options)


def test_printing_the_prompt(command, qwen2, tmp_path):
    flags = ["-m", qwen2.model, "--print-prompt", "-p", r"C:\new"]
    want = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nC:\\new<|im_end|>\n<|im_start|>assistant\n{\n"
    assert command(*flags, "-sys", "S", "--no-escape", "--prefill", "{").out == want
    (tmp_path / "template").write_text("Q: {{ messages[-1].content }}")
    assert command(*flags, "--chat-template-file", tmp_path / "template").out == "Q: C:\new\n"


def test_flags_without_meaning_get_one_note(command, qwen2):
    status, out, err = command(
        *qwen2.flags, "-p", "Hi", *SHORT, "-ngl", -1, "--mlock", "--no-mmap", "-tb", 4, "-fa", "--no_warmup"
    )
    assert (status, out) == (0, answer(qwen2, "Hi"))
    assert [line for line in err.splitlines() if "no effect" in line] == [
        "qvl: note: these flags have no effect here: -ngl --mlock --no-mmap -tb -fa --no-warmup"
    ]


@pytest.mark.parametrize("flags", [["--mirostat", "2"], ["-ngx", "1"], ["--temp", "warm"], ["-l", "5"], ["-p"]])
def test_bad_flags_get_one_line(command, qwen2, flags):
    status, out, err = command("-m", qwen2.model, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert flags[0] in err


@pytest.mark.parametrize("subcommand", ["", *qvl.cli.SUBCOMMANDS])
def test_help_imports_nothing_heavy(subcommand):
    status, out, err = run_qvl(*subcommand.split(), "--help", PYTHONPROFILEIMPORTTIME=1)
    assert (status, out[:10]) == (0, "usage: qvl")
    assert not any(name in err for name in ("numpy", "numba", "PIL", "huggingface", "jinja2"))


def test_an_answer_imports_neither_numba_nor_the_converter_s_packages(qwen25, command):
    command(*qwen25.flags, "-p", "Hi", "-n", 1)  # Numba is needed only to compile
    status, _, err = run_qvl(*qwen25.flags, "-p", "Hi", "-n", 1, PYTHONPROFILEIMPORTTIME=1)
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert status == 0 and "llvmlite" in imported and not imported & {"numba", "gguf", "safetensors", "sentencepiece"}


@pytest.mark.slow
def test_after_warmup_nothing_is_compiled(qwen25, png, tmp_path):
    files = converted(qwen25.folder, "q8_0")
    assert "compiling" in run_qvl("warmup", *files.flags, QVL_CACHE=tmp_path).err
    status, _, err = run_qvl(*files.flags, "--image", png, "-p", "Hi", "-n", 5, QVL_CACHE=tmp_path)
    assert status == 0
    assert "compiling" not in err
    compiled = {part for path in tmp_path.glob("kernels/*/*") for part in path.name.split("-")}
    assert compiled & set(FORMATS) == {"Q8_0", "F16", "F32"}  # the files' own types


@pytest.mark.slow
def test_bench_reports_each_stage(command, qwen25, png):
    status, out, _ = command("bench", *qwen25.flags, "--image", png, "-p", 30, "-n", 2, "-r", 1)
    stages = [line.partition(":")[0] for line in out.splitlines()[1:] if not line.startswith(" ")]
    assert (status, stages) == (0, ["encode 140x84", "prefill 30", "decode 2"])
    assert (out.count("of peak"), out.count("of the read rate")) == (2, 1)


def test_bench_sweeps_thread_counts(qwen2, command, png, monkeypatch):
    monkeypatch.setattr("qvl.system.machine.max_threads", lambda: 3)
    _, *rows = command(
        "bench", *qwen2.flags, "--image", png, "-p", 9, "-n", 2, "-r", 1, "-t", 3, "--sweep"
    ).out.splitlines()
    assert [row.split()[0] for row in rows] == ["1", "2", "3"] and rows[0].count("(100%)") == 3
    assert all(stage in row for row in rows for stage in ("encode", "prefill", "decode"))


def test_a_closed_pipe_is_no_error(qwen2):
    arguments = [*COMMAND, *map(str, [*qwen2.flags, "-p", "Hi", "--ignore-eos", *BIASES])]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        said = process.stderr.read()
    assert process.returncode == 141 and b"Traceback" not in said and b"error" not in said


class Session:
    """The command with a terminal for its input, and its two outputs kept apart."""

    def __init__(self, *arguments):
        self.keyboard, terminal = os.openpty()
        pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)], **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )

    def until(self, text, stream="stderr"):
        seen, deadline, source = b"", time.monotonic() + 120, getattr(self.process, stream)
        while text.encode() not in seen:
            assert select.select([source], [], [], max(0, deadline - time.monotonic()))[0], seen
            more = os.read(source.fileno(), 65536)
            assert more, seen
            seen += more
        return seen.decode()

    def type(self, line, until="\n> "):
        os.write(self.keyboard, line.encode() + b"\n")
        return self.until(until)


@posix_only
def test_a_chat(qwen2, png):
    chat = Session(*qwen2.flags, *SHORT)
    assert "/image" in chat.until("\n> ")
    assert "error: cannot read absent.png" in chat.type("/image absent.png")
    chat.type(f"/image '{png}'")
    assert "pictures" in chat.type("Hi")
    later = chat.type("More")
    assert "pictures" not in later and "more cached" in later
    chat.type("/clear")
    chat.type("Ho")
    os.write(chat.keyboard, b"/quit\n")
    first, second, third = chat.process.communicate(timeout=60)[0].decode().splitlines(keepends=True)
    assert (chat.process.returncode, first, third) == (0, answer(qwen2, "Hi", [png]), answer(qwen2, "Ho"))
    turns = [
        ("user", [{"type": "image", "image": png}, {"type": "text", "text": "Hi"}]),
        ("assistant", first[:-1]),
        ("user", "More"),
    ]
    assert second == answer(qwen2, [{"role": role, "content": content} for role, content in turns])


@posix_only
def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(qwen2):
    chat = Session(*qwen2.flags, *BIASES, "--ignore-eos", "-c", 10**6)
    chat.until("\n> ")
    os.write(chat.keyboard, b"Hi\n")
    chat.until("b", "stdout")
    chat.process.send_signal(signal.SIGINT)
    assert "stopped" in chat.until("\n> ")
    os.write(chat.keyboard, b"\x04")
    assert chat.process.wait(60) == 0


@pytest.mark.slow
@posix_only
def test_ctrl_c_in_the_middle_of_encoding(qwen2, png):
    """This picture would take many minutes."""
    run = Session(
        *qwen2.flags,
        "--image",
        png,
        "-p",
        "Hi",
        "--image-min-tokens",
        30000,
        "--image-max-tokens",
        40000,
        "-c",
        50000,
        "--precision",
        "exact",
    )
    run.until("is read at")
    time.sleep(3)
    run.process.send_signal(signal.SIGINT)
    assert run.process.communicate(timeout=30) == (b"", b"qvl: interrupted\n")
    assert run.process.returncode == 130
