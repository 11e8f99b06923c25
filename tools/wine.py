"""Run the README's first command and the quick tests on Windows Python, under Wine.

    python -m tools.wine FOLDER
    python -m tools.wine FOLDER --only tests -- tests/cli/test_command.py -k pipe

FOLDER keeps Python, the packages, the model and the compiled kernels, so a second run starts at once. What follows
`--` goes to pytest. It needs micromamba, and Debian's wine, wine64 and gcc-mingw-w64-x86-64.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

ROOT = Path(__file__).resolve().parent.parent
PYTHON = "3.11"
LINKER = "x86_64-w64-mingw32-gcc"
PROGRAMS = {"wine": "Debian's wine and wine64", LINKER: "Debian's gcc-mingw-w64-x86-64", "micromamba": "micromamba"}
LONGEST_TIMEOUT = 2**31 // 1000  # seconds: a Windows socket counts milliseconds in 32 bits
# Wheels written in Rust import this function, which Wine 8 lacks. advapi32 has an equivalent.
FORWARDER = "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def windows_path(path: Path) -> str:
    """Return a host path as Wine sees it, on drive Z."""
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    """A Wine prefix with Windows Python, kept in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder / "python"
        self.python = self.home / "python.exe"
        searched = (self.home, self.home / "Library" / "bin", self.home / "Scripts")
        # The host's Python settings and caches would leak into the Windows one.
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "XDG_"))}
        for name in kept.keys() & {"HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"}:
            kept[name] = str(min(int(kept[name]), LONGEST_TIMEOUT))
        self.environment = kept | {
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",  # Python's own C runtime; no offer of Mono or Gecko
            "WINEPATH": ";".join(map(windows_path, searched)),
            "LC_ALL": "C.UTF-8",  # or Wine cannot store a file's name that is not ASCII
            "QVL_CACHE": windows_path(folder / "cache"),
            "HF_HOME": windows_path(folder / "huggingface"),
            "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine 8 says that it has made a symbolic link, and makes none
        }

    def run(self, *command: str | Path) -> tuple[int, str]:
        """Run a command, echo its output, and return the exit status and the output.

        The output goes through a pipe, as in a hosted CI run.
        """
        print("==", shlex.join(map(str, command)), flush=True)
        output = b""
        with subprocess.Popen(
            ["wine", *command], cwd=ROOT, env=self.environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
        ) as process:
            assert process.stdout
            while data := os.read(process.stdout.fileno(), 1 << 16):
                output += data
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
        return process.returncode, output.decode(errors="replace")

    def require(self, *command: str | Path) -> None:
        """Run a command, and exit if it fails."""
        if status := self.run(*command)[0]:
            sys.exit(f"that command ended with status {status}; if it does so again, delete {self.folder}")

    def set_up(self) -> None:
        """Install Python and pip, and the DLL that Wine lacks, unless an earlier run has done so."""
        ready = self.folder / "ready"
        if ready.exists():
            return
        if not self.python.exists():
            create = ["micromamba", "create", "-q", "-y", "--platform", "win-64", "-c", "conda-forge"]
            subprocess.run([*create, "-p", self.home, f"python={PYTHON}"], check=True)
        # micromamba lays pip out for the host, in a folder that Windows cannot tell from Python's own `Lib`.
        shutil.rmtree(self.home / "lib", ignore_errors=True)
        exports = self.folder / "bcryptprimitives.def"
        exports.write_text(FORWARDER)
        library = self.home / "bcryptprimitives.dll"
        subprocess.run([LINKER, "-shared", "-nostdlib", "-Wl,--entry=0", "-o", library, exports], check=True)
        self.require("winecfg", "-v", "win10")
        self.require(self.python, "-m", "ensurepip")
        ready.touch()

    def first_command_answers(self) -> bool:
        """Run the README's first command, and return whether it gives the answer that the README states."""
        found = re.search(r"&& qvl (.+)\n```\s+It answers `(.+?)`", (ROOT / "README.md").read_text())
        if not found:
            sys.exit("README.md no longer has `pip install . && qvl ...` and then `It answers`; update tools/wine.py")
        status, output = self.run(self.home / "Scripts" / "qvl.exe", *shlex.split(found[1]))
        return status == 0 and found[2] in output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["readme", "tests"])
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    flags = parser.parse_args(sys.argv[1:end])
    if missing := [package for program, package in PROGRAMS.items() if not shutil.which(program)]:
        sys.exit(f"this script needs {', and '.join(missing)}; install what is missing")

    flags.folder.mkdir(parents=True, exist_ok=True)
    windows = Windows(flags.folder.resolve())
    windows.set_up()
    # At every run, so that the folder follows this clone and its dependencies.
    windows.require(windows.python, "-m", "pip", "install", "-q", "-e", ".[test]")
    passed = {}
    if flags.only != "tests":
        passed["The README's first command"] = windows.first_command_answers()
    if flags.only != "readme":
        passed["The tests"] = windows.run(windows.python, "-m", "pytest", "-q", *sys.argv[end + 1 :])[0] == 0
    for name, outcome in passed.items():
        print(f"== {name} {'passed' if outcome else 'FAILED'}")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
