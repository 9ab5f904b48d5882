"""Print the path of a Python that has the given requirement files' packages, making .venv/ if this one lacks them.

With --rehearsal in place of files, that Python has a CUDA build of torch, and the environment is .venv-rehearsal/.
With SKIP_COMPILEALL=1, the install compiles no bytecode, and leaves that to the first import of each module.
"""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_FOR_REHEARSALS = sys.argv[1:] == ["--rehearsal"]
FILES = ["requirements.txt", "requirements-rehearsal.txt"] if IS_FOR_REHEARSALS else sys.argv[1:]
VENV = ROOT / (".venv-rehearsal" if IS_FOR_REHEARSALS else ".venv")
PYTHON = VENV / "bin" / "python"
MARK = VENV / "made-by-the-scripts"
OLDEST_PYTHON = (3, 11)
OLDEST = {
    "torch": (2, 11),
    "pydantic": (2, 7),
    "datasets": (4, 0),
    "tomli": (2, 1),
    "filelock": (3, 20),
    "sentencepiece": (0, 2, 3),
}


def pins(*files: Path) -> dict:
    """Return each package's pinned line, by its name. A later file overrides an earlier one."""
    lines = [line for file in files for line in file.read_text().splitlines() if "==" in line]
    return {line.split("==")[0]: line for line in lines}


def has_packages(file: Path) -> bool:
    # Of torch's builds, only the one for CUDA 13 brings the last of these.
    names = [*pins(file), *(["nvidia-cudnn-cu13"] if IS_FOR_REHEARSALS else [])]
    try:
        versions = {name: metadata.version(name) for name in names}
    except metadata.PackageNotFoundError:
        return False
    # Version 1 of tokenizers has another interface.
    return versions.get("tokenizers", "0.").startswith("0.") and all(
        tuple(map(int, re.findall(r"\d+", versions[name]))) >= OLDEST[name] for name in OLDEST if name in versions
    )


def stamp(file: Path) -> Path:
    """Return the path of the copy of a requirements file that is made once pip has installed it."""
    return VENV / f"installed-{file.name}"


def is_installed(file: Path) -> bool:
    return stamp(file).exists() and stamp(file).read_text() == file.read_text()


def is_the_users() -> bool:
    return VENV.is_dir() and any(VENV.iterdir()) and not MARK.exists()


def install(files: list) -> None:
    unfinished = VENV / "unfinished"
    print(f"Installing the pinned packages into {VENV}. This happens once.", file=sys.stderr)
    VENV.mkdir(exist_ok=True)
    MARK.touch()
    # pip counts a package as installed even if it was killed halfway through it, so start again in that case.
    starts_again = unfinished.exists() or not PYTHON.exists()
    unfinished.touch()
    if starts_again:
        # The running Python may belong to the environment that is about to be deleted.
        base = Path(sys.executable).resolve()
        for file in VENV.glob("installed-*"):
            file.unlink()
        for folder in ("bin", "lib"):
            shutil.rmtree(VENV / folder, ignore_errors=True)
        subprocess.run([base, "-m", "venv", str(VENV)], stdout=sys.stderr, check=True)
    pip = [PYTHON, "-m", "pip", "install", "--no-compile"]
    subprocess.run([*pip, *pins(*files).values()], stdout=sys.stderr, check=True)
    if not os.environ.get("SKIP_COMPILEALL"):
        # pip would compile on one core. Like pip, this passes over files that are written for another Python.
        subprocess.run([PYTHON, "-W", "ignore", "-m", "compileall", "-qq", "-j0", VENV / "lib"], stdout=sys.stderr)
    for file in files:
        stamp(file).write_text(file.read_text())
    unfinished.unlink()


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"Error: Python 3.11 or newer is needed, but {sys.executable} is {sys.version.split()[0]}")
    files = [ROOT / name for name in FILES]
    is_active = Path(sys.prefix).resolve() == VENV.resolve()
    if (not is_active or is_the_users()) and all(map(has_packages, files)):
        print(sys.executable)
        return
    if is_the_users():
        if not is_active and PYTHON.exists() and (VENV / "pyvenv.cfg").exists():
            os.execv(PYTHON, [PYTHON, *sys.argv])
        wanted = " ".join(f"-r {file}" for file in files)
        sys.exit(f"Error: {VENV} is your own, and lacks packages. Run its pip with `install {wanted}`, or move it away")
    try:
        if not all(map(is_installed, files)):
            with open(f"{VENV}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not all(map(is_installed, files)):
                    install(files)
    except (subprocess.CalledProcessError, KeyboardInterrupt):
        sys.exit(f"Error: {VENV} is not finished. The next call sets it up again")
    print(PYTHON)


if __name__ == "__main__":
    main()
