"""Times the hosts of examples/hosts on 2 ranks, each over the one in C++ in the same round."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from contenders import spread

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "hosts"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where Lockstep is installed")
    parser.add_argument("hosts", type=Path, help="where examples/hosts is built")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=50)
    given = parser.parse_args()
    commands = {name: [given.hosts / f"host_{name}"] for name in ("cpp", "c", "fortran")}
    library = next(given.prefix.glob("lib*/liblockstep.so"))
    commands["python"] = [sys.executable, EXAMPLE / "host.py", library]

    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for number in range(given.rounds):
        for name in list(commands)[:: 1 if number % 2 == 0 else -1]:
            with tempfile.TemporaryDirectory() as folder:
                launch = [given.prefix / "bin" / "lockstep-run", "-n", "2", "--", *commands[name]]
                output = subprocess.check_output([*launch, folder, str(given.steps)], text=True)
            seconds[name].append(float(output.split()[-1]))
    print(f"cpp: {1000 * spread(seconds['cpp'])['value'] / given.steps:.1f} ms a step")
    for name in list(commands)[1:]:
        ratios = spread([a / b for a, b in zip(seconds[name], seconds["cpp"], strict=True)])
        print("{}: {value:.3f} ({low:.3f} to {high:.3f})".format(name, **ratios))


if __name__ == "__main__":
    main()
