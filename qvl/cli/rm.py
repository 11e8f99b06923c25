"""`qvl rm`: remove models from qvl's cache and the Hugging Face cache."""

from collections.abc import Sequence

from qvl.cli.parser import Parser
from qvl.errors import printable
from qvl.system.progress import readable_size

DESCRIPTION = """Remove models from qvl's cache and the Hugging Face cache. Other programs' stores are never changed.

  qvl rm owner/repo:Q8_0    one model, and its projector if no other uses that
  qvl rm owner/repo         all that is kept of the repository"""


def build_parser() -> Parser:
    parser = Parser("qvl rm", DESCRIPTION)
    parser.add_argument("names", metavar="NAME", nargs="+", help="as `qvl models` lists it")
    parser.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")
    return parser


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.loading.stores.removal import plan_removal

    verb, effect = ("would remove", "would free") if flags.dry_run else ("removed", "freed")
    for removal in plan_removal(flags.names):  # a wrong name raises before anything is removed
        if not flags.dry_run:
            removal.execute()
        print(f"{verb} {printable(removal.description)}, which {effect} {readable_size(removal.size)}")
        for path in removal.kept:
            print(f"  {printable(str(path))} stays, since it seems to be your own")
