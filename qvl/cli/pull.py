"""`qvl pull`: download a model from Hugging Face without running it."""

from collections.abc import Sequence

from qvl.cli.parser import Parser
from qvl.errors import QvlError
from qvl.files.names import HubOnly, parse_hub_name

DESCRIPTION = """Download a model and its projector from Hugging Face, as -hf would, and print their paths.
A repository of safetensors is converted.

  qvl pull Qwen/Qwen3-VL-4B-Instruct-GGUF:Q8_0"""


def build_parser() -> Parser:
    parser = Parser("qvl pull", DESCRIPTION)
    add = parser.add_argument
    add("name", metavar="OWNER/REPO[:QUANT]", nargs="?", help="also after hf.co/, or the address of its page")
    add("-hf", "-hfr", "--hf-repo", "-m", "--model", metavar="OWNER/REPO[:QUANT]", help="the same, as a flag")
    add("-hff", "--hf-file", metavar="FILE", help="the repository's model file, in place of QUANT")
    add("--no-mmproj", action="store_true", help="download no projector")
    add("-hft", "--hf-token", metavar="TOKEN", help="for private repositories (default: HF_TOKEN)")
    return parser


def main(arguments: Sequence[str]) -> None:
    parser = build_parser()
    flags = parser.read(arguments)
    if bool(flags.name) == bool(flags.hf_repo):
        parser.error("give one repository")
    if not parse_hub_name(name := flags.name or flags.hf_repo):
        raise QvlError(
            f"{name} is no repository on Hugging Face; write owner/repo or owner/repo:quant. For one of Ollama's "
            "models run `ollama pull`, and -m will find it"
        )

    from qvl.loading.sources import HubOptions, find_model

    source = find_model(HubOnly(name), HubOptions(flags.hf_file, not flags.no_mmproj, flags.hf_token))
    print(*filter(None, [source.model, source.projector]), sep="\n")
