"""Send a server many mixed requests, bad ones and disconnects among them, and check that it stays healthy.

    python -m tools.soak 2000 -m MODEL --mmproj MMPROJ [more flags of `qvl serve`]

It fails on any 5xx, on a request that gets the wrong kind of status, and if anything is still running at the end.
It prints the server's memory as it goes, which must level off.
"""

import contextlib
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from tools.client import CHAT, Client, serving, user

CLIENTS = 12
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "count", "parameters": SCHEMA}}
BAD = [
    {"messages": []},
    {"messages": [{"role": "robot", "content": "Hi"}]},
    {"messages": [user({"type": "image_url", "image_url": "data:image/png;base64,AAAA"})]},
    {"messages": [user({"type": "image_url", "image_url": "picture.png"})]},
    {"messages": [user("\ud800")]},
    {"messages": [user("long " * 300_000)]},
    {"temperature": -1},
    {"n": 1000},
    {"json_schema": {"type": "strin"}},
    {"regex": "("},
    {"logit_bias": {"99999999": 1}},
    {"tool_choice": "required", "tools": []},
]


def _question(rng: random.Random) -> dict[str, Any]:
    """Return a random chat request. Half of the pictures come from a few that repeat."""
    parts: list[Any] = [" ".join(rng.choices(["what", "is", "the", "total", "here", "?"], k=rng.choice([2, 20, 90])))]
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        pixels = np.random.default_rng(rng.randrange(rng.choice([4, 10**9])))
        shape = (*pixels.integers(20, 200, 2), 3)
        parts.insert(rng.randrange(2), Image.fromarray(pixels.integers(0, 256, shape, np.uint8)))
    extra = rng.choice(
        [{}, {}, {"n": 3}, {"top_logprobs": 3}, {"stop": ["e"]}, {"json_schema": SCHEMA}, {"tools": [TOOL]}]
    )
    return {"messages": [user(*parts)], "max_tokens": rng.randrange(40), "temperature": rng.random()} | extra


def one_request(client: Client, seed: int) -> str:
    """Send one request of a random kind, check the response, and return the kind."""
    rng = random.Random(seed)
    body = _question(rng)
    endless = {"max_tokens": 4000, "ignore_eos": True, "json_schema": None, "stop": None}
    [kind] = rng.choices(
        ["whole", "stream", "completion", "bad", "not JSON", "left", "left a stream"], [6, 6, 1, 3, 1, 2, 2]
    )
    if kind == "stream":
        choices = [choice for chunk in client.chunks(body) for choice in chunk["choices"]]
        assert sum(bool(choice["finish_reason"]) for choice in choices) == body.get("n", 1), seed
    elif kind == "left":
        with client.open(CHAT, body | endless):
            time.sleep(rng.random() / 5)
    elif kind == "left a stream":
        with contextlib.closing(client.chunks(body | endless)) as chunks:
            list(zip(range(rng.randrange(1, 6)), chunks, strict=False))
    else:
        route, body, want = {
            "whole": (CHAT, body, 200),
            "completion": ("/v1/completions", {"prompt": ["One", "Two"], "max_tokens": 8}, 200),
            "bad": (CHAT, body | rng.choice(BAD), 400),
            "not JSON": (CHAT, json.dumps(body).encode()[: rng.randrange(50)], 400),
        }[kind]
        status, answer = client.ask(route, body)
        assert status == want, (seed, status, answer)
    return kind


def soak(client: Client, count: int, reports: int = 10) -> Counter[str]:
    """Send `count` requests from concurrent clients, check that the server ends up idle, and count them by kind."""
    kinds: Counter[str] = Counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done, kind in enumerate(pool.map(lambda seed: one_request(client, seed), range(count)), 1):
            kinds[kind] += 1
            if done % max(1, count // reports) == 0:
                metrics = client.metrics()
                names = "process_resident_memory_bytes", "qvl_prefix_cache_bytes", "qvl_vision_cache_bytes"
                sizes = [metrics.get(name, 0) / 2**20 for name in names]
                print("{:5} requests: {:.0f} MiB, with caches of {:.0f} and {:.0f}".format(done, *sizes), flush=True)
    deadline = time.monotonic() + 20
    while (metrics := client.metrics())["qvl_running_answers"] + metrics["qvl_waiting_answers"]:
        assert time.monotonic() < deadline, "a request is stuck"
        time.sleep(0.1)
    assert not [name for name in metrics if 'status="5' in name], metrics
    return kinds


if __name__ == "__main__":
    with serving(*sys.argv[2:]) as (client, _):
        print(dict(soak(client, int(sys.argv[1]))), "and no 5xx, and nothing is still running")
