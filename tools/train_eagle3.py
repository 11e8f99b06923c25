"""Train a small EAGLE-3 head for SmolLM2-135M on that model's own answers, and check qvl's use of it.

    python -m tools.train_eagle3 FOLDER [--answers 400] [--epochs 6]

Random weights cannot show that qvl pairs features and tokens as training does. This head can: on prompts that it has
not seen, qvl must accept its first draft tokens about as often as they are right here, and far less often when the
features are one position late. A head that is already in FOLDER is only checked.
"""

import argparse
import itertools
import json
import random
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download

import qvl
from qvl.convert import convert
from qvl.engine.speculative.drafters import DraftHead
from qvl.loading.loader import load_engine
from qvl.options.loading import LoadOptions
from tests.support.torch_heads import Eagle3

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS = (2, 15, 27)
ANSWER_TOKENS = 96
DRAFT_VOCABULARY = 3072
BATCH = 8
TOPICS = """rivers|bread|chess|bicycles|volcanoes|libraries|bees|sleep|trains|the moon|coffee|taxes|bridges|music|glass|
forests|maps|whales|clocks|paper|rain|markets|gardens|magnets|languages|deserts|theatre|vaccines|ships|batteries|cheese|
football|museums|earthquakes|banks|wolves|painting|airports|rice|computers|schools|islands|medicine|farming|poetry|steel|
winter|elections|cameras|oceans|horses|electricity|newspapers|tea|mountains|robots|castles|insects|money|dancing"""
TASKS = (
    *("Explain {} to a child.", "Write a short story about {}.", "List five facts about {}.", "Why do {} matter?"),
    *("Describe the history of {}.", "Write a letter to a friend about {}.", "What are the problems with {}?"),
    *("Give advice to someone who wants to learn about {}.", "How will {} change in the future?", "Define {}."),
    *("Write a paragraph for a textbook about {}.", "What do people get wrong about {}?"),
)


class Example(NamedTuple):
    """One training sequence. Row i holds token i's features and token i + 1, and its label is token i + 2."""

    features: torch.Tensor
    tokens: torch.Tensor
    labels: torch.Tensor  # -1 where that token is not the answer's, or is its first


def prompts() -> tuple[list[str], list[str]]:
    """Return prompts to train on, and prompts on other topics to check with."""
    topics = [each.strip() for each in TOPICS.split("|")]
    known, fresh = ([task.format(topic) for topic in part for task in TASKS] for part in (topics[:-8], topics[-8:]))
    return random.Random(0).sample(known, len(known)), fresh[::2]


@torch.no_grad()
def examples(model: qvl.Model, target: torch.nn.Module, questions: list[str]) -> list[Example]:
    """Generate a greedy answer to each question, and return it with the target's hidden states at `TAPS`."""
    engine = load_engine(LoadOptions(TARGET))  # for the tokens of each prompt
    made = []
    for question, result in zip(
        questions, model.generate_batch(questions, temperature=0, max_tokens=ANSWER_TOKENS), strict=True
    ):
        asked = engine.prepare_one(question).prompt.token_keys.tolist()
        tokens = torch.tensor(asked + result.tokens)
        entering = target.model(tokens[None], output_hidden_states=True).hidden_states
        labels = tokens[2:].clone()
        labels[: len(asked) - 1] = -1
        made.append(Example(torch.cat([entering[each][0, :-2] for each in TAPS], -1), tokens[1:-1], labels))
    return made


def logits_of(head: Eagle3, target: torch.nn.Module, batch: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the head's logits and the labels for a padded batch."""
    features, tokens, labels = (
        torch.nn.utils.rnn.pad_sequence(part, True, padding)
        for part, padding in zip(zip(*batch, strict=True), (0, 0, -1), strict=True)
    )
    positions = torch.arange(tokens.shape[1]).expand(3, -1)
    return head(target.model.embed_tokens(tokens), head.fc(features), positions)[0], labels


def train(head: Eagle3, target: torch.nn.Module, data: list[Example], epochs: int) -> None:
    """Choose the most frequent tokens as the draft vocabulary, and train the head."""
    counts = Counter(torch.cat([each.labels for each in data]).tolist())
    kept = torch.tensor(
        sorted(sorted(range(target.config.vocab_size), key=lambda each: -counts[each])[:DRAFT_VOCABULARY])
    )
    rows = torch.full((target.config.vocab_size + 1,), -1).index_put((kept,), torch.arange(len(kept)))
    with torch.no_grad():
        head.d2t.copy_(kept - torch.arange(len(kept)))
        head.lm_head.weight.copy_(target.lm_head.weight[kept] / 4)
        # Scale the weights to their input features, some of which are in the hundreds.
        head.fc.weight /= torch.cat([each.features[1:] for each in data[:50]]).std(0).clamp(1)
    scale = head.fc.weight.detach().std(0) / head.fc.weight.detach().std(0).max()
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.5e-3, total_steps=epochs * (len(data) // BATCH), pct_start=0.1
    )
    for epoch in range(1, epochs + 1):
        random.Random(epoch).shuffle(data)
        for start in range(0, len(data) - BATCH + 1, BATCH):
            logits, labels = logits_of(head, target, data[start : start + BATCH])
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[labels].flatten(), ignore_index=-1)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1)
            before = head.fc.weight.detach().clone()
            optimizer.step()
            schedule.step()
            head.fc.weight.data = torch.lerp(before, head.fc.weight.data, scale)  # smaller steps for larger features
        print(f"epoch {epoch}: loss {loss.item():.2f}")


@torch.no_grad()
def accuracy(head: Eagle3, target: torch.nn.Module, data: list[Example]) -> tuple[float, float]:
    """Return the head's accuracy at every position, and at only those where speculative decoding would draft.

    After an accepted draft token, the target model gives the next token, so no draft is made for it.
    """
    everywhere = []
    visited = []
    for example in data:
        logits, labels = logits_of(head, target, [example])
        rows = logits.argmax(-1)
        everywhere += (right := (rows + head.d2t[rows] == labels)[labels >= 0].tolist())
        rest = iter(right)
        for is_right in rest:
            visited += [is_right, *itertools.islice(rest, is_right)][:1]  # a right draft skips the next position
    return sum(everywhere) / len(everywhere), sum(visited) / len(visited)


def acceptance(draft: Path, questions: list[str]) -> float:
    """Return the share of draft tokens that qvl accepts, drafting one at a time."""
    model = qvl.load(TARGET, draft=draft, draft_tokens=1, parallel=12, cache_ram=0)
    results = model.generate_batch(questions, temperature=0, max_tokens=ANSWER_TOKENS)
    return sum(each.accepted for each in results) / sum(each.drafted for each in results)


def one_late(drafter: DraftHead, draft_state, keys, logit_rows, feed=DraftHead._feed):  # type: ignore[no-untyped-def]  # noqa: SLF001
    """Stand in for `DraftHead._feed`, pairing each token with the features of the one before."""
    seen = draft_state.seen
    draft_state.seen = [
        each._replace(features=before.features) for before, each in zip(seen[:1] + seen, seen, strict=False)
    ]
    try:
        return feed(drafter, draft_state, keys, logit_rows)
    finally:
        draft_state.seen = seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--answers", type=int, default=400)
    parser.add_argument("--epochs", type=int, default=6)
    flags = parser.parse_args()
    known, fresh = prompts()
    sys.stdout.reconfigure(line_buffering=True)
    torch.manual_seed(0)
    source = snapshot_download(TARGET, allow_patterns=["*.json", "model.safetensors", "*.txt"])
    target = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    config = json.loads(Path(source, "config.json").read_text())
    config |= {"num_hidden_layers": 1, "head_dim": 64, "draft_vocab_size": DRAFT_VOCABULARY}
    model = qvl.load(TARGET, parallel=24, cache_ram=0)
    head = Eagle3(config)
    weights = flags.folder / "model.safetensors"
    if not weights.exists():
        train(head, target, examples(model, target, known[: flags.answers]), flags.epochs)
        flags.folder.mkdir(parents=True, exist_ok=True)
        (flags.folder / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(head.state_dict(), weights)
    head.load_state_dict(safetensors.torch.load_file(weights))

    everywhere, visited = accuracy(head, target, examples(model, target, fresh))
    print(f"the trainer, on {len(fresh)} fresh prompts: {everywhere:.1%}; where decoding would guess, {visited:.1%}")
    [draft] = convert(flags.folder, "eagle3", flags.folder, "f16")
    print(f"qvl accepts {(accepted := acceptance(draft, fresh)):.1%}")
    with mock.patch.object(DraftHead, "_feed", one_late):
        print(f"with the features one position late, {(late := acceptance(draft, fresh)):.1%}")
    sys.exit(abs(accepted - everywhere) > 0.03 or late > accepted - 0.05)


if __name__ == "__main__":
    main()
