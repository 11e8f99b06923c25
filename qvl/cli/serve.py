"""`qvl serve`: load a model and serve the APIs and the chat page."""

import argparse
import importlib.util
import ipaddress
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from qvl.cli.answers import add_answer_flags, answer_options
from qvl.cli.llama_flags import SERVER_TUNING, SERVER_UNSUPPORTED, SERVER_VARIABLES, add_llama_flags
from qvl.cli.model_flags import add_model_flags, load_model
from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.plain import exists, user_path
from qvl.files.text import read_text
from qvl.options.settings import Settings
from qvl.server.policy import DEFAULT_MAX_TOKENS, Policy
from qvl.system.notices import warn

DESCRIPTION = """Serve a model to the clients of OpenAI, Anthropic, Ollama and llama-server, and to a browser at /.

  qvl serve -m model.gguf --mmproj mmproj.gguf --port 8080"""
_PACKAGES = ("anyio", "fastapi", "markdown_it", "prometheus_client", "uvicorn")  # from the `serve` extra
# The fields of `Policy` that have a flag of the same name, each with its metavar and help text.
_LIMITS = {
    "max_body": ("MIB", "of a request, with the pictures that it names"),
    "max_pixels": ("N", "in one picture"),
    "max_images": ("N", "pictures, pages, videos and sounds in one request"),
    "max_queue": ("N", "answers that may wait, beyond --parallel"),
}


def build_parser() -> Parser:
    parser = Parser("qvl serve", DESCRIPTION, "qvl serve (-m FILE [--mmproj FILE] | -hf OWNER/REPO) [flags]")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, help="0 is any free one (default: %(default)s)")
    add("-a", "--alias", metavar="NAME", help="the model's name in /v1/models (default: its file's)")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="that clients must send; repeat it for several (default: QVL_API_KEY)",
    )
    add("--api-key-file", action="append", default=[], metavar="FILE", help="more keys, one on each line")
    add("--webui", "--ui", action=argparse.BooleanOptionalAction, default=True, help="serve the chat page at /")
    add("--embeddings", "--embedding", action="store_true", help="give embeddings, whatever the model's name")
    add("--rerank", "--reranking", action="store_true", help="rerank, whatever the model's name")
    add("--ignore-tools", action="store_true", help="leave tools out of the prompt, unless a call is required")
    add = parser.add_argument_group("allowing more (repeat a flag for several)").add_argument
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name by which clients reach this server")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site whose pages may call it")
    add("--allow-fetch", action="append", default=[], metavar="HOST[:PORT]", help="a host to fetch pictures from")
    add("--media-path", metavar="FOLDER", help="a folder whose pictures may be named by file:// URLs")
    add = parser.add_argument_group("limits").add_argument
    for name, (unit, meaning) in _LIMITS.items():
        flag = "--" + name.replace("_", "-")
        default = getattr(Policy, name)
        add(flag, type=int, default=default, metavar=unit, help=f"{meaning} (default: {default})")
    add_model_flags(parser)
    add_answer_flags(
        parser, "defaults for requests", f"most tokens in an answer (default: as asked, or else {DEFAULT_MAX_TOKENS})"
    )
    add_llama_flags(parser, SERVER_TUNING, SERVER_UNSUPPORTED)
    return parser


def read_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Read the flags, and the environment's variables for those that are not given. qvl's own key comes first."""
    own = {"--api-key": "QVL_API_KEY"} if os.environ.get("QVL_API_KEY") else {}
    return build_parser().read(arguments, SERVER_VARIABLES | own)


def _checked_values(flag: str, values: list[str], pattern: str, example: str) -> list[str]:
    """Check a repeated flag's values against `pattern`, and return them in lower case without trailing slashes."""
    for value in values:
        if not re.fullmatch(pattern, value):
            raise QvlError(f"{flag} takes something like {example}, not {value!r}")
    return [value.lower().rstrip("/") for value in values]


def _api_keys(flags: argparse.Namespace) -> list[str]:
    """Return the keys that the flags give. A key with commas is one key, so that no short part of it opens the door."""
    given = flags.api_key or ([os.environ["QVL_API_KEY"]] if "QVL_API_KEY" in os.environ else [])
    keys = [*given]
    for path in flags.api_key_file:
        lines = [line.strip() for line in read_text(path).splitlines()]
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise QvlError(f"{path} has no API key; write one on each line")
        keys += listed
    if not all(re.fullmatch(r"[!-~]+", each) for each in keys):
        raise QvlError("an API key is empty, or has more than visible ASCII; give another, or none")
    if any("," in key for key in given):
        warn("the API key is taken whole, with its commas; for several keys repeat --api-key")
    return keys


def _policy(flags: argparse.Namespace) -> Policy:
    """Build the server's access rules and request limits from the flags."""
    from qvl.options.checks import checked_integer

    folder = None if flags.media_path is None else Path(os.path.realpath(user_path(flags.media_path)))
    if folder and not (flags.media_path and folder.is_dir()):
        raise QvlError(f"--media-path {flags.media_path!r} is not a folder; check the path")
    minimum = {"max_images": 0, "max_queue": 0}
    host_and_port = r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?"
    return Policy(
        api_keys=_api_keys(flags),
        serves_page=flags.webui,
        hosts=[
            flags.host.lower(),
            *_checked_values("--allow-host", flags.allow_host, r"\*|[\w.-]+", "qvl.example.org"),
        ],
        origins=_checked_values(
            "--allow-origin", flags.allow_origin, rf"\*|[\w-]+://{host_and_port}/?", "https://app.example.org"
        ),
        fetch_hosts=_checked_values(
            "--allow-fetch", flags.allow_fetch, host_and_port, "files.example.org or files.example.org:8000"
        ),
        media_path=folder,
        embeds=flags.embeddings,
        reranks=flags.rerank,
        ignore_tools=flags.ignore_tools,
        max_tokens=sys.maxsize if (flags.max_tokens or 0) < 0 else flags.max_tokens,
        **{
            name: checked_integer("--" + name.replace("_", "-"), vars(flags)[name], minimum.get(name, 1))
            for name in _LIMITS
        },
    )


def main(arguments: Sequence[str]) -> None:
    flags = read_flags(arguments)
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        raise QvlError(
            f'serving needs {missing[0]}, from qvl\'s `serve` extra; in a clone, run `pip install ".[serve]"`'
        )
    if not 0 <= flags.port < 65536:
        raise QvlError(f"--port is {flags.port}; give a number from 0 to 65535")

    from qvl.server.app import create_app
    from qvl.server.listening import listen, serve

    policy = _policy(flags)
    options = answer_options(flags)
    Settings().updated(options)  # validates them before the model is loaded
    # Bind the port first, so that a port in use is reported before any download.
    with listen(flags.host, flags.port) as listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback and not policy.api_keys:
            warn("whoever can reach this machine can use this server; give it an --api-key")
        engine = load_model(flags)
        name = flags.alias or flags.hf_repo or (Path(flags.model).stem if exists(flags.model) else flags.model)
        app = create_app(engine, name, engine.defaults.updated(options), policy)
        print(f"serving {name} at http://{f'[{address}]' if ':' in address else address}:{port}", flush=True)
        serve(app, listener)
