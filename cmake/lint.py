"""Runs clang-format, clang-tidy, ruff and mypy on the whole tree, or on the folders named.

Parsing LibTorch is nearly all of clang-tidy's time, so the sources of a folder are checked as one
unit. Where their private names collide, the unit is halved until they do not.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...]


def find_tool(*names: str) -> str:
    for name in names:
        if shutil.which(name):
            return name
    sys.exit(f"{names[-1]} is not installed; `make lint` installs it")


def project_files(folders: list[str], *suffixes: str) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *folders]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return sorted({name for name in names if name.endswith(suffixes) and (ROOT / name).exists()})


def parsing_flags(command: str) -> tuple[str, ...]:
    """The flags that change what a source means, in one word each."""
    words = shlex.split(command)
    joined = [a + b if a == "-isystem" else a for a, b in zip(words, [*words[1:], ""], strict=True)]
    return tuple(word for word in joined if word.startswith(("-I", "-isystem", "-D", "-m")))


def units_of(build: Path, names: list[str]) -> dict[str, list[Source]]:
    commands = json.loads((build / "compile_commands.json").read_text())
    # A source that is compiled for several instruction sets is checked with the last of them.
    flags = {Path(entry["file"]).resolve(): parsing_flags(entry["command"]) for entry in commands}
    units: dict[str, list[Source]] = {}
    for name in names:
        path = ROOT / name
        if path not in flags:
            continue
        parts = Path(name).parts
        unit = "-".join(parts[:2] if parts[0] == "tests" else parts[:1])
        instruction_set = "".join(flag for flag in flags[path] if flag.startswith("-m"))
        units.setdefault(unit + instruction_set, []).append(Source(path, flags[path]))
    return units


def tidy(build: Path, name: str, sources: list[Source]) -> bool:
    unit = build / "lint" / f"{name}.cpp"
    unit.parent.mkdir(exist_ok=True)
    lines = []
    for number, source in enumerate(sources):
        is_program = re.search(r"^int main\(", source.path.read_text(), re.MULTILINE)
        include = f'#include "{source.path}"'
        lines += (
            [f"#define main main_{number}", include, "#undef main"] if is_program else [include]
        )
    unit.write_text("\n".join(lines) + "\n")
    flags = dict.fromkeys(flag for source in sources for flag in source.flags)
    tool = find_tool("clang-tidy-22", "clang-tidy-19", "clang-tidy")
    config = f"--config-file={ROOT / '.clang-tidy'}"
    started = time.monotonic()
    result = subprocess.run(
        [tool, "--quiet", config, str(unit), "--", "-std=c++20", "-w", *flags],
        capture_output=True,
        text=True,
    )
    if "clang-diagnostic-error" in result.stdout and len(sources) > 1:
        first_error = next(
            line for line in result.stdout.splitlines() if "diagnostic-error" in line
        )
        print(f"clang-tidy {name}: halving, because of {first_error}", flush=True)
        half = len(sources) // 2
        first = tidy(build, f"{name}-1", sources[:half])
        return tidy(build, f"{name}-2", sources[half:]) and first
    print(
        f"clang-tidy {name}: {len(sources)} files, {time.monotonic() - started:.0f} s", flush=True
    )
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def passes(command: list[str], files: list[str]) -> bool:
    return not files or subprocess.run([*command, *files], cwd=ROOT).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("folders", nargs="*")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    for folder in arguments.folders:
        if not (ROOT / folder).exists():
            parser.error(f"there is no {folder} in {ROOT}")

    cpp = project_files(arguments.folders, ".cpp", ".h", ".hpp", ".cu", ".cuh")
    python = project_files(arguments.folders, ".py")
    typed = [name for name in python if not name.startswith("tests/")]
    clang_format = find_tool("clang-format-14", "clang-format")
    results = {
        "clang-format": passes([clang_format, "--dry-run", "--Werror"], cpp),
        "ruff check": passes([sys.executable, "-m", "ruff", "check"], python),
        "ruff format": passes([sys.executable, "-m", "ruff", "format", "--check"], python),
        "mypy": passes([sys.executable, "-m", "mypy"], typed),
    }
    units = units_of(build, [name for name in cpp if name.endswith(".cpp")])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results["clang-tidy"] = all(list(pool.map(lambda unit: tidy(build, *unit), units.items())))

    failed = [tool for tool, passed in results.items() if not passed]
    print(f"Lint failed: {', '.join(failed)}" if failed else "Lint passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
