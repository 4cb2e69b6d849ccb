"""Gather wheels for a machine that has torch and no network: python -m tests.hardware.wheelhouse

The versions, and what each package needs, are those of the environment that runs this.
"""

import argparse
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PYTHON = "3.12"
LEFT_OUT = {"torch", "ray"}  # torch must suit the device, and the tests start their ranks without Ray
SOURCE_ONLY = {"antlr4-python3-runtime"}  # it is plain Python, so a wheel that is built here runs anywhere
GLIBC_MINORS = range(17, 29)


def read_installed(text):
    """Versions by name, from the output of `pip list` or `pip freeze`. None stands for any version."""
    lines = (line.replace("==", " ").split() for line in text.splitlines())
    return {
        canonicalize_name(words[0]): words[1] if words[1:] and words[1][0].isdigit() else None
        for words in lines
        if words
    }


def missing(installed, machine):
    """The names of the packages that the machine lacks, or has in a version that will not do."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = {"python_version": PYTHON, "python_full_version": f"{PYTHON}.0", "platform_machine": machine}
    target |= {"sys_platform": "linux", "platform_system": "Linux", "extra": ""}
    pending, names = [*project["dependencies"], "pytest>=8"], set()
    while pending:
        wanted = Requirement(pending.pop())
        name = canonicalize_name(wanted.name)
        if name in names | LEFT_OUT or (wanted.marker and not wanted.marker.evaluate(target)):
            continue
        version = installed.get(name)
        if name not in installed or (version and not wanted.specifier.contains(version, prereleases=True)):
            names.add(name)
            pending += metadata.requires(name) or ()
    return names


def gather(names, machine, folder):
    def pip(command, chosen, *options):
        pins = [f"{name}=={metadata.version(name)}" for name in sorted(chosen)]
        if pins:
            subprocess.run(
                [sys.executable, "-m", "pip", command, "-q", "--no-deps", *options, *pins], check=True
            )

    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.whl"):  # two versions of a package would stop the installation
        old.unlink()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    target = [f"--python-version={PYTHON}", *(f"--platform={tag}_{machine}" for tag in tags)]
    pip("download", names - SOURCE_ONLY, "--only-binary=:all:", f"--dest={folder}", *target)
    pip("wheel", names & SOURCE_ONLY, f"--wheel-dir={folder}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), default="x86_64")
    parser.add_argument("--have", type=argparse.FileType(), help="that machine's `pip list`, to leave out")
    parser.add_argument("--folder", type=Path, default=Path("wheelhouse"))
    args = parser.parse_args()
    gather(
        missing(read_installed(args.have.read() if args.have else ""), args.machine),
        args.machine,
        args.folder,
    )
    sizes = [wheel.stat().st_size for wheel in args.folder.glob("*.whl")]
    print(f"{args.folder} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
