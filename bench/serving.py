"""Time `qvl serve` through its own routes, and llama.cpp's decoding of as many sequences, in turn.

    python -m bench.serving FOLDER [--rounds 3] [--only throughput,second,sharing]

FOLDER is as for `bench.compare`. Run nothing else meanwhile.
"""

import argparse
import contextlib
import random
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bench.compare import PICTURE
from bench.engines import SETTINGS, EngineProcess
from qvl.evaluate.speed import noise
from qvl.system.machine import default_threads
from tools.client import CHAT, Client, serving, user
from tools.random_weights import ensure_files

CLIENTS = 8
PROMPT_TOKENS = 32
STEPS = 24
# With log-probabilities every token has a chunk, even one that is part of a character. They cost a little time.
ENDLESS = {"ignore_eos": True, "temperature": 1, "logprobs": 0}


def _follow(client: Client, times: list[float], enough: threading.Event) -> None:
    """Stream an endless answer, and append each token's arrival time to `times` until `enough` is set."""
    body = ENDLESS | {"prompt": random.choices(range(1000), k=PROMPT_TOKENS)}
    with contextlib.closing(client.chunks(body, "/v1/completions")) as chunks:
        for _ in chunks:
            times.append(time.perf_counter())
            if enough.is_set():
                return


@contextlib.contextmanager
def streams(client: Client, count: int) -> Any:
    """Start `count` endless streams, and yield their lists of token times once all are decoding."""
    times = [[] for _ in range(count)]
    enough = threading.Event()
    with ThreadPoolExecutor(count) as pool:
        followers = [pool.submit(_follow, client, each, enough) for each in times]
        try:
            while min(map(len, times)) < 2 and not any(each.done() for each in followers):
                time.sleep(0.2)
            yield times
        finally:
            enough.set()
    for follower in followers:
        follower.result()
    _until_idle(client)


def _until_idle(client: Client) -> None:
    while client.metrics()["qvl_running_answers"]:
        time.sleep(0.05)


def tokens_per_second(client: Client, count: int) -> float:
    """Return the total decode throughput of `count` concurrent clients."""
    with streams(client, count) as times:
        first = len(times[0])
        while len(times[0]) <= first + STEPS:
            time.sleep(0.5)
    return count * STEPS / (times[0][first + STEPS] - times[0][first])


def throughput(client: Client, model: Path, flags: argparse.Namespace) -> None:
    """Compare the throughput of many clients with that of one, and with llama.cpp's batched decode."""
    rates = defaultdict(list)
    with contextlib.ExitStack() as stack:
        peers = {
            each: stack.enter_context(EngineProcess(model, None, flags.threads, 1024, each, CLIENTS))
            for each in SETTINGS
        }
        for peer in peers.values():
            peer("prefill", PROMPT_TOKENS)
        for _ in range(flags.rounds):
            for count in (1, CLIENTS):
                rates[count].append(tokens_per_second(client, count))
            for setting, peer in peers.items():
                rates[setting].append(CLIENTS / peer("decode", STEPS // 2))
    best = max(SETTINGS, key=lambda setting: median(rates[setting]))
    print(f"{CLIENTS} clients: {median(rates[CLIENTS]):.1f} tokens/s")
    for name, other in (("one client", rates[1]), (f"llama.cpp's {CLIENTS} sequences, {best}", rates[best])):
        ratios = np.divide(rates[CLIENTS], other)
        ratio = median(rates[CLIENTS]) / median(other)
        print(f"  {ratio:.2f}x (rounds {ratios.min():.2f}-{ratios.max():.2f}) {name}: {median(other):.1f} tokens/s")


def _first_token(client: Client, *parts: Any) -> float:
    body = {"messages": [user(*parts)], "max_tokens": 1}
    began = time.perf_counter()
    status, answer = client.ask(CHAT, body)
    assert status == 200, answer
    return time.perf_counter() - began


def second(client: Client, _: Path, flags: argparse.Namespace) -> None:
    """Time a second question about the same picture, which the prefix cache or the vision cache speeds up."""
    rounds = []
    for picture in (noise(PICTURE) for _ in range(flags.rounds)):
        questions = (picture, "What is the total?"), (picture, "Who wrote it?"), ("And the date?", picture)
        rounds.append([_first_token(client, *parts) for parts in questions])
    first, again, text_first = np.median(rounds, axis=0)
    print(f"first question {first:.1f} s; a second {again:.2f} s ({again / first:.1%})", end="; ")
    print(f"in a new chat with the text before the picture {text_first:.1f} s ({text_first / first:.0%})")


def sharing(client: Client, _: Path, flags: argparse.Namespace) -> None:
    """Measure how encoding a picture slows another stream, and how soon a disconnect cancels a request."""
    alone = tokens_per_second(client, 1)
    with streams(client, 1) as [times]:
        began = time.perf_counter()
        seconds = _first_token(client, noise(flags.picture), "What is the total?")
    gaps = np.diff([each for each in times if began <= each <= began + seconds])
    print(f"while a picture is read, in {seconds:.0f} s: a stream keeps {1 / gaps.mean() / alone:.0%}", end=" ")
    print(f"of its speed, and its longest pause is {gaps.max():.2f} s")

    delays = []
    for parts in ([noise(flags.picture)], ["What is the total? " * 300]):
        for wait in (0.3, 2, 5):
            with client.open(CHAT, {"messages": [user(*parts)]}):
                time.sleep(wait)
            left = time.perf_counter()
            while client.metrics()["qvl_running_answers"]:
                time.sleep(0.02)
            delays.append(time.perf_counter() - left)
    print(f"a client that leaves during encoding or prefill is let go within {max(delays):.2f} s")


def main() -> None:
    parts = {part.__name__: part for part in (throughput, second, sharing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=lambda text: text.split(","), default=parts)
    parser.add_argument(
        "--picture", type=lambda text: tuple(map(int, text.split("x"))), default=PICTURE, help="to share"
    )
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    model, mmproj, _ = ensure_files(flags.folder, "3B")
    no_drafts = "--draft-max", 0  # random weights repeat themselves, which would give prompt lookup an unfair gain
    with serving("-m", model, "--mmproj", mmproj, "-t", flags.threads, "-n", -1, *no_drafts) as (client, _):
        _first_token(client, noise((112, 112)), "Hi")  # compiles, and pages in the weights
        for name in flags.only:
            parts[name](client, model, flags)


if __name__ == "__main__":
    main()
