"""llama.cpp's flags that qvl lacks. Those that only tune it get a note, and the others are refused by name."""

import argparse
import contextlib
from collections.abc import Mapping
from typing import Any

from qvl.cli.parser import Parser

# Flags for GPUs, tuning and logs. None of them could change an answer here.
# The keys are argparse's `nargs`: None for one value, "?" for an optional value, and 0 for no value.
TUNING: Mapping[Any, str] = {
    None: """-ngl --gpu-layers --n-gpu-layers -tb --threads-batch -b --batch-size -ub --ubatch-size -dev --device -sm
        --split-mode -ts --tensor-split -mg --main-gpu -ot --override-tensor -ncmoe --n-cpu-moe --numa -C --cpu-mask -Cr
        --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch
        --prio-batch --poll-batch -dt --defrag-thold -fitt --fit-target -fitc --fit-ctx --keep -lv --verbosity
        --log-verbosity --log-file"""
    # The same for a draft model, and the sizes of llama.cpp's own prompt lookup.
    """ --draft-min --draft-n-min --spec-draft-n-min --draft-p-min --spec-draft-p-min --draft-p-split
        --spec-draft-p-split -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft
        --spec-draft-device -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft
        --spec-draft-threads-batch -cd --ctx-size-draft -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd
        --cache-type-v-draft --spec-draft-type-v -Cd --cpu-mask-draft --spec-draft-cpu-mask -Crd --cpu-range-draft
        --spec-draft-cpu-range --cpu-strict-draft --spec-draft-cpu-strict --prio-draft --spec-draft-prio --poll-draft
        --spec-draft-poll -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch --cpu-strict-batch-draft
        --spec-draft-cpu-strict-batch --prio-batch-draft --spec-draft-prio-batch --poll-batch-draft
        --spec-draft-poll-batch -otd --override-tensor-draft --spec-draft-override-tensor -ncmoed --n-cpu-moe-draft
        --spec-draft-n-cpu-moe --spec-draft-ncmoe --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match
        --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n
        --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m
        --spec-ngram-map-k4v-min-hits --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits -lcs
        --lookup-cache-static -lcd --lookup-cache-dynamic"""
    # These only tune a sampler whose switch is in `UNSUPPORTED`.
    """ --mirostat-lr --mirostat-ent --dynatemp-exp --xtc-threshold --dry-base --dry-allowed-length --dry-penalty-last-n
        --dry-sequence-breaker --adaptive-decay""",
    "?": "-fa --flash-attn -fit --fit --log-colors",
    0: """--mlock --mmap --no-mmap --warmup --no-warmup --mmproj-offload --no-mmproj-offload -kvo --kv-offload -nkvo
        --no-kv-offload --repack -nr --no-repack --no-host --op-offload --no-op-offload -cmoe --cpu-moe -dio --direct-io
        -ndio --no-direct-io --swa-full --jinja --no-jinja --perf --no-perf --mmproj-auto --check-tensors -bs
        --backend-sampling -v --verbose --log-verbose --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
        -cmoed --cpu-moe-draft --spec-draft-cpu-moe --spec-default -kvu --kv-unified -no-kvu --no-kv-unified
        --no-context-shift""",
}
SERVER_TUNING: Mapping[Any, str] = {
    None: """-ctxcp --ctx-checkpoints --swa-checkpoints -cpent --checkpoint-every-n-tokens --tags --webui-config
        --ui-config --webui-config-file --ui-config-file -to --timeout --threads-http --cache-reuse --slot-save-path
        -sps --slot-prompt-similarity --sleep-idle-seconds --models-max""",
    0: """-cb --cont-batching -nocb --no-cont-batching --cache-idle-slots --no-cache-idle-slots --reuse-port --metrics
        --cache-prompt --no-cache-prompt --props --slots --no-slots --no-webui-mcp-proxy --no-ui-mcp-proxy -e --escape
        --no-escape --prefill-assistant --no-skip-chat-parsing --models-autoload --no-models-autoload --spm-infill""",
}

_SAMPLER = "qvl has no such sampler; use --temp, --top-k, --top-p, --min-p and the penalties"
_ROPE = "qvl takes RoPE's settings from the model's file"
# Each entry is flags, the values that switch the feature off (None for a flag without a value), and what to do instead.
Refusals = list[tuple[str, tuple[Any, ...] | None, str]]
UNSUPPORTED: Refusals = [
    ("--mirostat --dynatemp-range --xtc-probability --dry-multiplier", (0,), _SAMPLER),
    ("--typical --typical-p", (1,), _SAMPLER),
    ("--top-nsigma --top-n-sigma --adaptive-target", (-1,), _SAMPLER),
    ("--samplers --sampler-seq --sampling-seq", (), "qvl's samplers have a fixed order"),
    ("--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx", (), _ROPE),
    ("--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast", (-1,), _ROPE),
    ("--override-kv", (), "edit the file's metadata with gguf-set-metadata"),
    ("--control-vector --control-vector-scaled --control-vector-layer-range", (), "qvl has no control vectors"),
    ("-mu --model-url -mmu --mmproj-url -dr --docker-repo", (), "use -hf, or download the file and give its path"),
    ("--context-shift", None, "qvl never drops a part of the prompt; raise --ctx-size"),
    ("--reasoning-budget-message", (), "qvl ends the reasoning without a message"),
]
SERVER_UNSUPPORTED: Refusals = [
    ("--reasoning-format", ("auto", "deepseek"), "qvl always sends reasoning apart from the answer"),
    ("--skip-chat-parsing", None, "qvl always sends reasoning and tool calls apart from the answer"),
    ("--no-prefill-assistant", None, "qvl always continues a final assistant message"),
    ("--lora-init-without-apply", None, "an adapter applies to every request"),
    ("--ssl-key-file --ssl-cert-file --api-prefix --path", (), "put a reverse proxy in front of qvl"),
    ("--models-dir --models-preset", (), "one server has one model; name it with -m"),
    ("--pooling", ("last", "rank"), "qvl pools the last token, as Qwen's models do"),
    ("--embd-normalize", (2,), "qvl's vectors always have the length 1"),
    ("--tools", (), "qvl runs no tools itself"),
    ("--webui-mcp-proxy --ui-mcp-proxy", None, "qvl has no MCP proxy"),
    ("-mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v", (), "qvl does not generate speech"),
    ("--tts-use-guide-tokens", None, "qvl does not generate speech"),
    (
        """--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec
        --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default --gpt-oss-120b-default
        --vision-gemma-4b-default --vision-gemma-12b-default""",
        None,
        "name a model with -hf",
    ),
    ("-cl --cache-list", None, "run `qvl models`"),
    ("--version --license --list-devices --completion-bash --usage", None, "run `qvl --version` or `qvl --help`"),
]

# The environment variables of llama-server, by the flag that each stands for. Those of `TUNING` are not read.
SERVER_VARIABLES = {
    f"--{name}": "LLAMA_ARG_" + name.upper().replace("-", "_")
    for name in """model mmproj hf-repo hf-file threads ctx-size n-predict cache-type-k cache-type-v top-k cache-ram
        alias host port image-min-tokens image-max-tokens reasoning chat-template chat-template-file spec-type webui ui
        spec-draft-model spec-draft-n-max draft-max mmproj-auto rope-scale rope-freq-base rope-freq-scale yarn-orig-ctx
        model-url mmproj-url docker-repo context-shift api-prefix ssl-key-file ssl-cert-file models-dir models-preset
        skip-chat-parsing prefill-assistant embeddings reranking pooling tools yarn-ext-factor yarn-attn-factor
        yarn-beta-slow yarn-beta-fast webui-mcp-proxy ui-mcp-proxy""".split()  # noqa: SIM905
} | {
    "--parallel": "LLAMA_ARG_N_PARALLEL",
    "--reasoning-budget": "LLAMA_ARG_THINK_BUDGET",
    "--reasoning-format": "LLAMA_ARG_THINK",
    "--reasoning-budget-message": "LLAMA_ARG_THINK_BUDGET_MESSAGE",
    "--path": "LLAMA_ARG_STATIC_PATH",
    "--hf-repo-v": "LLAMA_ARG_HF_REPO_V",
    "--hf-file-v": "LLAMA_ARG_HF_FILE_V",
    "--rope-scaling": "LLAMA_ARG_ROPE_SCALING_TYPE",
    "--spec-draft-hf": "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    "--chat-template-kwargs": "LLAMA_CHAT_TEMPLATE_KWARGS",
    "--offline": "LLAMA_OFFLINE",
    "--api-key": "LLAMA_API_KEY",
}


class _Ignore(argparse.Action):
    """Records a flag that has no effect here, so that one note can list them all."""

    def __call__(self, parser: Any, flags: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        flags.ignored = [*flags.ignored, flag]


class _Refuse(argparse.Action):
    """Refuses a flag, unless its value switches its feature off. `const` holds those values and the advice."""

    def __call__(self, parser: Any, flags: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        neutral, advice = self.const
        with contextlib.suppress(TypeError, ValueError):
            value = float(value)
        if value not in (neutral or ()):
            parser.error(f"{flag} of llama.cpp is not supported: {advice}")


def add_llama_flags(parser: Parser, tuning: Mapping[Any, str], unsupported: Refusals) -> None:
    """Add flags that `--help` does not list. The ignored ones that are given end up in `ignored`."""
    hidden: dict[str, Any] = {"dest": "ignored", "default": [], "help": argparse.SUPPRESS}
    for nargs, names in tuning.items():
        parser.add_argument(*names.split(), nargs=nargs, action=_Ignore, **hidden)
    for names, neutral, advice in unsupported:
        nargs = 0 if neutral is None else None
        parser.add_argument(*names.split(), nargs=nargs, action=_Refuse, const=(neutral, advice), **hidden)
