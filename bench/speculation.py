"""Time speculative against plain decoding, in qvl and llama.cpp, on SmolLM2-1.7B with the 135M as its draft model.

    python -m bench.speculation [--rounds 3] [--tokens 128] [--quant q4_k_m]

Answers are greedy. llama.cpp runs its own rule for a draft model: up to 16 draft tokens, while each has a
probability of 75% or more. Its loop is written out here, because `llama-cpp-python` builds only the library.
"""

import argparse
import sys
import time
from collections import defaultdict
from statistics import median

import numpy as np

import qvl
from qvl.loading.loader import load_engine
from qvl.loading.sources import from_hub
from qvl.options.loading import LoadOptions
from qvl.system.machine import default_threads
from qvl_kernels import ISA
from tools.llama_peer import LlamaCpp

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:q8_0"
LETTER = (
    "Dear customer, thank you for your order of 14 March. The oak desk and the reading lamp will leave our warehouse "
    "on Monday, and should reach you within four working days. The bookshelf is out of stock untill the end of the "
    "month, so we will send it separately at no extra cost. If nobody is at home, the driver will leave a card with a "
    "number that you can call to agree on another day. Please check each parcel before you sign for it, and tell us "
    "within a week if anything is damaged. You may return any item within thirty days, provided that it is unused."
)
TASKS = {
    "copy": f"{LETTER}\n\nRepeat this letter word for word, but change the date to 2 April.",
    "rewording": f"Correct the spelling in this letter, and write out the whole letter.\n\n{LETTER}",
    "code": "Write a Python class for a stack, with the methods push, pop, peek, is_empty and size, and docstrings.",
    "JSON": "Write a JSON list of the eight planets. Give each an id, a name, a type and has_rings.",
    "story": "Write an unusual, surreal story about a lighthouse keeper.",
    "failing": "Write an unusual, surreal story about a lighthouse keeper.",  # sampled, so drafts are rejected
}
HOT_SAMPLING = {"temperature": 2.0, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "seed": 0}
PEER_MAX_DRAFTS = 16
PEER_MIN_PROBABILITY = 0.75
PEER_TOP_K = 10


def peer_drafts(draft: LlamaCpp, tokens: list[int]) -> list[int]:
    """Return the draft tokens that llama.cpp's rule proposes after `tokens`."""
    drafts: list[int] = []
    while len(drafts) < PEER_MAX_DRAFTS:
        logits = draft.feed(drafts[-1:] or tokens[draft.position :])[0]
        if 1 / np.exp(np.partition(logits, -PEER_TOP_K)[-PEER_TOP_K:] - logits.max()).sum() < PEER_MIN_PROBABILITY:
            break
        drafts.append(int(logits.argmax()))
    return drafts


def peer_rate(target: LlamaCpp, draft: LlamaCpp | None, prompt: list[int], count: int) -> float:
    """Return llama.cpp's decode speed in tokens per second. The prompt stays in the KV caches between calls."""
    for model in filter(None, (draft, target)):
        model.roll_back(min(model.position, len(prompt) - 1))
        logits = model.feed(prompt[model.position :])[0]
    tokens = [*prompt, int(logits.argmax())]
    began = time.perf_counter()
    while len(tokens) < len(prompt) + count:
        drafts = peer_drafts(draft, tokens) if draft else []
        chosen = target.feed([tokens[-1], *drafts], 1 + len(drafts)).argmax(1).tolist()
        tokens += chosen[: 1 + next((at for at, token in enumerate(drafts) if token != chosen[at]), len(drafts))]
        for model in filter(None, (target, draft)):
            model.roll_back(min(model.position, len(tokens) - 1))
    return (len(tokens) - len(prompt) - 1) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--quant", default="q4_k_m")
    parser.add_argument("--only", type=lambda text: text.split(","), default=[*TASKS])
    parser.add_argument("--no-peer", action="store_true")
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    files = [from_hub(each)[0] for each in (f"{TARGET}:{flags.quant}", DRAFT)]
    models = {
        "plain": qvl.load(files[0], draft_tokens=0),
        "lookup": qvl.load(files[0]),
        "draft": qvl.load(files[0], draft=files[1]),
    }
    target, draft = (LlamaCpp(each, threads=default_threads()) for each in files)
    print(f"{flags.quant}, {default_threads()} threads, {ISA.name}; tokens a second, as medians of {flags.rounds}")
    tokenizing = load_engine(LoadOptions(files[0]))  # to give llama.cpp the same prompt tokens
    for model in models.values():
        model.generate("Count to ten.", max_tokens=16)
    for task in flags.only:
        rates = defaultdict(list)
        results = {}
        sampling = HOT_SAMPLING if task == "failing" else {"temperature": 0}
        prompt = tokenizing.prepare_one(TASKS[task]).prompt.token_keys.tolist()
        target.roll_back(0)
        draft.roll_back(0)
        for _ in range(flags.rounds):
            for name, model in models.items():
                results[name] = result = model.generate(TASKS[task], max_tokens=flags.tokens, **sampling)
                assert result.tokens == results["plain"].tokens
                rates[name].append((result.timings.decode_steps + result.accepted) / result.timings.decode)
            if not flags.no_peer and task != "failing":
                for name, drafter in (("peer", None), ("peer draft", draft)):
                    rates[name].append(peer_rate(target, drafter, prompt, len(result.tokens)))
        medians = {name: median(each) for name, each in rates.items()}
        print(f"{task}, {len(result.tokens)} tokens: plain {medians['plain']:.1f}")
        for name in ("lookup", "draft"):
            ratios = np.divide(rates[name], rates["plain"])
            result = results[name]
            spread = f"{ratios.min():.2f}-{ratios.max():.2f}"
            right = f"{result.accepted} of {result.drafted} right"
            print(f"  {name} {medians[name]:.1f}: {medians[name] / medians['plain']:.2f}x ({spread}), {right}")
        if "peer" in medians:
            plain = medians["peer"]
            speculative = medians["peer draft"]
            print(f"  llama.cpp {plain:.1f}, and with the draft {speculative:.1f}: {speculative / plain:.2f}x")


if __name__ == "__main__":
    main()
