"""A commit's library in a folder of its own, and the proof that it is the one in use."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("slimskip", "layers", "backends")


def export(commit: str | None, folder: Path) -> None:
    """None stands for the working tree. It is copied too, so that you can edit it meanwhile."""
    folder.mkdir()
    if commit is None:
        for name in FOLDERS:
            shutil.copytree(ROOT / name, folder / name, symlinks=True)
        return
    command = ["git", "archive", "--end-of-options", commit, *FOLDERS]
    archive = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True, capture_output=True)


def check_imported_from(folder: Path) -> None:
    """An editable install supplies, unasked, any module that the folder lacks."""
    for name, module in list(sys.modules.items()):
        file = name.partition(".")[0] == "slimskip" and getattr(module, "__file__", None)
        if file and not Path(file).resolve().is_relative_to(folder.resolve()):
            raise ImportError(f"{name} came from {file}, and not from the library under test")
