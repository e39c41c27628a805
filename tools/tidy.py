"""Runs clang-tidy over the build's sources in parallel, skipping those that have passed with the same content."""

import argparse
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bide-tidy"
TIDY = "clang-tidy-22"


@functools.cache
def includes(path: Path) -> list[Path]:
    """The project's own files, generated ones too, that `path` includes directly."""
    names = re.findall(r'^\s*#\s*include\s*["<]([^">]+)', path.read_text(), re.MULTILINE)
    return [
        file.resolve() for name in names for folder in (path.parent, ROOT, BUILD) if (file := folder / name).is_file()
    ]


def fingerprint(source: Path, settings: str) -> str:
    """A hash of all that the verdict depends on. The pinned versions stand for other projects' headers."""
    files, unread = {ROOT / ".clang-tidy", ROOT / "requirements.txt"}, [source]
    while unread:
        if (file := unread.pop()) not in files:
            files.add(file)
            unread += includes(file)
    digest = hashlib.sha256(settings.replace(str(ROOT), "").encode())
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def check(source: Path, settings: str) -> bool:
    passed = CACHE / fingerprint(source, settings)
    if passed.exists():
        return True
    result = subprocess.run([TIDY, "--quiet", "-p", BUILD, source], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
        return False
    passed.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: every source in the build")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="default: one per core")
    args = parser.parse_args()
    database = BUILD / "compile_commands.json"
    if not database.exists() or not shutil.which(TIDY):
        parser.error(f"this needs {TIDY} and a finished build: run make")

    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in json.loads(database.read_text())}
    sources = [file.resolve() for file in args.files] or [file for file in commands if BUILD not in file.parents]
    if unknown := [file for file in sources if file not in commands]:
        parser.error(f"{unknown[0]} is not compiled by the build")

    version = subprocess.run([TIDY, "--version"], check=True, capture_output=True, text=True).stdout
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = sum(pool.map(lambda source: check(source, version + commands[source]), sources))
    print(f"clang-tidy: {passed} of {len(sources)} files are clean")
    return 0 if passed == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
