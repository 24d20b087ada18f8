"""Make an environment beside this file, and run something in it. Needs only Python.

python bootstrap.py demo [OPTIONS]        the package alone, then `lapis-snn demo`
python bootstrap.py test [OPTIONS]        with every host library, then pytest; --slow runs more
python bootstrap.py docs                  the manual as a site, in build/site
python bootstrap.py lint                  ruff, mypy and import-linter
python3.10 bootstrap.py lava [OPTIONS]    with lava-dl and spikingjelly 0.0.0.0.14, then pytest
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
LAVA_EXTRAS = "lava,spikingjelly,snntorch,nir,test"
PARALLEL = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
# These run on lava-dl's torch 2.3 too, the oldest that we support.
OLD_TORCH_TESTS = ["tests/core", "tests/hosts", "tests/laplex"]
# Its Triton cannot interpret a scan; the other environment tests that.
OLD_TORCH_TESTS += ["--ignore=tests/laplex/test_triton.py"]

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
CPU_INDEX_IS_SET = CPU_INDEX in os.environ.get("PIP_EXTRA_INDEX_URL", "")
CPU_ADVICE = (
    "torch's usual build brings about 5 GB of CUDA libraries, and this machine shows no GPU.\n"
    f"For its CPU build, stop now and set PIP_EXTRA_INDEX_URL={CPU_INDEX}"
)


def check_compiler() -> None:
    """tonic needs expelliarmus, which has no wheel for Python 3.12 or newer."""
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "").split()
    if sys.version_info >= (3, 12) and compiler and not shutil.which(compiler[0]):
        sys.exit(
            f"On this Python, tonic needs a C compiler, and there is no {compiler[0]}. "
            "Install one, or run this with Python 3.11."
        )


def environment(name: str, extras: str) -> Path:
    """The folder of programs of an environment that holds this checkout and ``extras``."""
    folder = ROOT / name
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    requirements = hashlib.sha256((ROOT / "setup.cfg").read_bytes() + extras.encode()).hexdigest()
    installed = folder / f"installed-{requirements[:12]}"
    # An environment holds absolute paths, so a copy's would run the original clone's code.
    if any(mark.read_bytes() not in (b"", bytes(ROOT)) for mark in folder.glob("installed-*")):
        sys.exit(f"{folder} was made before this clone was moved or copied; delete it, and rerun")
    if not installed.exists():
        if extras == "dev":
            check_compiler()
        print(f"Installing into {folder}; the first time takes some minutes.", file=sys.stderr)
        if sys.platform == "linux" and not shutil.which("nvidia-smi") and not CPU_INDEX_IS_SET:
            print(CPU_ADVICE, file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        project = f"{ROOT}[{extras}]" if extras else str(ROOT)
        install = [programs / "python", "-m", "pip", "install", "--editable", project]
        subprocess.run(install, check=True, stdout=sys.stderr)
        installed.write_bytes(bytes(ROOT))
    return programs


def commands(task: str, options: list[str]) -> list[list[object]]:
    if task == "demo":
        return [[environment(".venv", "") / "lapis-snn", "demo", *options]]
    if task == "lava":
        if sys.version_info[:2] != (3, 10):
            sys.exit("lava-dl needs Python 3.10: run python3.10 bootstrap.py lava")
        pytest = [environment(".venv-lava", LAVA_EXTRAS) / "python", "-m", "pytest", *options]
        # Lava cannot be imported once a process has started workers, so it gets its own.
        return [[*pytest, "tests/lava"], [*pytest, *PARALLEL, *OLD_TORCH_TESTS]]
    programs = environment(".venv", "dev")
    if task == "test":
        return [[programs / "python", "-m", "pytest", *PARALLEL, *options]]
    if task == "docs":
        strictly = ["--fail-on-warning", "--fresh-env", "--quiet"]
        return [[programs / "sphinx-build", *strictly, "docs", "build/site", *options]]
    return [
        [programs / "ruff", "check"],
        [programs / "ruff", "format", "--check"],
        [programs / "mypy", "--package", "lapis_snn"],
        [programs / "lint-imports"],
    ]


def main() -> None:
    task, *options = sys.argv[1:] or [""]
    if task not in ("demo", "test", "docs", "lint", "lava"):
        sys.exit(__doc__)
    try:
        for command in commands(task, options):
            subprocess.run(
                list(map(str, command)), check=True, cwd=None if task == "demo" else ROOT
            )
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
