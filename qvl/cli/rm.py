"""`qvl rm`."""

from collections.abc import Sequence

from qvl.cli.parser import Parser
from qvl.errors import QvlError, printable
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

    plans = {name: plan_removal(name) for name in flags.names}  # a wrong name stops it before anything is removed
    for number, (name, removals) in enumerate(plans.items()):
        if number and not flags.dry_run:  # an earlier removal may have left a projector unused, or taken this model
            try:
                removals = plan_removal(name)
            except QvlError:
                continue
        for removal in removals:
            if not flags.dry_run:
                removal.execute()
            verbs = ("would remove", "would free") if flags.dry_run else ("removed", "freed")
            print(f"{verbs[0]} {printable(removal.description)}, which {verbs[1]} {readable_size(removal.size)}")
