"""Writing files and folders so that, whenever the process dies, the old or the new one is whole."""

import contextlib
import ctypes
import errno
import glob
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

_AT_CWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """An empty folder on the target's file system. Those that killed processes left are removed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:100]}.partial-"
    for stale in target.parent.glob(glob.escape(prefix) + "*"):
        owner = stale.name.removeprefix(prefix).partition("-")[0]
        if owner.isdigit() and not Path("/proc", owner).exists():
            shutil.rmtree(stale, ignore_errors=True)
    scratch = target.parent / f"{prefix}{os.getpid()}-{threading.get_native_id()}"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if the block succeeds."""
    target = Path(path).resolve()
    with scratch_beside(target) as scratch:
        draft = scratch / Path(path).name
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextlib.contextmanager
def atomic_folder(path: str | os.PathLike, own: Sequence[str]) -> Iterator[Path]:
    """The same for a folder. `own` lists what a save consists of, first the file that marks it as one.

    Other files in an earlier save's folder are kept. A folder that holds no such save is refused.
    """
    target = Path(path).resolve()
    if target.exists() and not (target / own[0]).exists() and (target.is_file() or any(target.iterdir())):
        raise FileExistsError(
            f"Will not save over {path}: it is not empty, and has no {own[0]} from an earlier save."
        )
    if Path.cwd().is_relative_to(target):
        raise ValueError(
            f"Cannot save to {path}: the folder is replaced as a whole, and is the working directory."
        )

    def ours(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if str(Path(folder, name).relative_to(target)) in own]

    with scratch_beside(target) as scratch:
        draft = scratch / "new"
        yield draft
        if not target.exists():
            draft.rename(target)
            return
        shutil.copytree(target, draft, symlinks=True, ignore=ours, dirs_exist_ok=True)
        _exchange(draft, target)


def _exchange(draft: Path, target: Path) -> None:
    rename = ctypes.CDLL(None, use_errno=True).renameat2
    if rename(_AT_CWD, bytes(draft), _AT_CWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        raise OSError(code, os.strerror(code), str(target))
    # Network file systems cannot exchange. For an instant, the old save is beside the target.
    previous = target.rename(target.with_name(f"{target.name}.previous-{os.getpid()}"))
    draft.rename(target)
    shutil.rmtree(previous)
