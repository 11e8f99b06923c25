"""A batch of mixed files that is stopped again and again must end with the rows of one that was left alone.

python -m tests.batch_trial FILES KILLS
"""

import sys
import tempfile
from pathlib import Path

from tests.support.checkpoints import converted, write_qwen
from tests.support.piles import interrupt, lines_in, memory_of, rows_in, running, wait_for_lines, write_pile


def main(folder, count, kills):
    files = converted(write_qwen(folder / "tiny", "qwen2_vl"))
    arguments = [write_pile(folder / "pile", count), *files.flags, "-p", "Read it.", "--precision", "exact"]
    arguments += ["-n", 12, "--temp", 1, "--seed", 5]
    calm, stopped = folder / "calm.jsonl", folder / "stopped.jsonl"
    with running(*arguments, "-o", calm) as process:
        for tenth in range(1, 11):
            while (
                process.poll() is None
                and len({id for id, _ in rows_in(calm)} if lines_in(calm) else ()) < count * tenth // 10 - 20
            ):
                wait_for_lines(process, calm, lines_in(calm) + 5)
            print(f"after about {count * tenth // 10} files: {memory_of(process)} MiB", flush=True)
        process.wait()
    want = rows_in(calm)
    print(f"{len(want)} rows, {sum('error' in row for row in want.values())} with an error", flush=True)
    hits = interrupt(arguments, stopped, len(want), kills)
    with running(*arguments, "-o", stopped) as process:
        process.wait()
    print(f"stopped {hits} times; the rows are {'equal' if rows_in(stopped) == want else 'DIFFERENT'}")
    sys.exit(rows_in(stopped) != want or hits < kills)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *map(int, sys.argv[1:]))
