"""Makes `.venv` and installs those of the named requirements that it lacks.

The environment also sees the packages of the interpreter that runs this script, so a torch that is
already there is reused, and with nothing missing no network is needed.
"""

import importlib.util
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
OLDEST_CMAKE = (3, 26)


def create() -> None:
    venv.create(VENV, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)


def link_packages() -> None:
    """--system-site-packages would miss a torch that lives in another virtual environment."""
    (packages,) = VENV.glob("lib/python*/site-packages")
    (packages / "hyperfuse.pth").write_text(f"{ROOT / 'python'}\n", encoding="utf-8")
    inherited = packages / "inherited.pth"
    if not inherited.exists() and Path(sys.prefix).resolve() != VENV:
        folders = site.getsitepackages()
        if site.ENABLE_USER_SITE:
            folders.insert(0, site.getusersitepackages())
        lines = (f"import site; site.addsitedir({folder!r})\n" for folder in folders)
        inherited.write_text("".join(lines), encoding="utf-8")


def has_cmake() -> bool:
    if not (cmake := shutil.which("cmake")):
        return False
    version = subprocess.check_output([cmake, "--version"], text=True).split()[2]
    return tuple(map(int, version.split(".")[:2])) >= OLDEST_CMAKE


def main(requirements: list[str]) -> None:
    if not PYTHON.exists():
        create()
    link_packages()
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip.append("--no-compile")  # Compiling all of torch's modules takes minutes; few are imported.
    if not has_cmake():
        subprocess.run([*pip, "--ignore-installed", "cmake"], check=True)
    print("Checking for", ", ".join(requirements), flush=True)
    subprocess.run([*pip, *requirements], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
