"""Kills a writer before each of its system calls in turn, fills its disk, and reports what is left.

It runs as a program of its own, so that it can fork cheaply, and so that it also shows that storage
works with no framework, safetensors or ml_dtypes to import.
"""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import traceback
from collections import defaultdict
from pathlib import Path


class NothingOptional:
    def find_spec(self, name, *_):
        if name in ("torch", "tensorflow", "keras", "safetensors", "ml_dtypes"):
            raise ModuleNotFoundError(name=name)


sys.meta_path.insert(0, NothingOptional())

import numpy as np  # noqa: E402

from slimskip.storage import ShardLoader, load, save, write_shards  # noqa: E402

OLD, NEW = np.arange(6000).reshape(6, -1), -np.arange(5000).reshape(5, -1)
CHANGES_THE_DISK = {"open", "write", "flush", "fsync", "link", "replace", "unlink", "mkdir"}


def in_child(prepare, action):
    """True if `action` was interrupted."""
    if not (child := os.fork()):
        try:
            prepare()
            action()
            os._exit(0)
        except OSError as error:
            if error.errno == errno.EFBIG and error.filename:
                os._exit(3)
            raise
        finally:
            traceback.print_exc()
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 3, -signal.SIGKILL), code
    return code != 0


def kill_at(step):
    steps = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CHANGES_THE_DISK and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def fill_disk_at(step):
    resource.setrlimit(resource.RLIMIT_FSIZE, (step * 4001, step * 4001))


def name_of(array):
    return next(name for name, a in {"old": OLD, "new": NEW}.items() if np.array_equal(array, a))


def sweep(label, reset, action, examine, outcomes):
    for fault, interrupt in {"kill": kill_at, "full": fill_disk_at}.items():
        for step in itertools.count():
            reset()
            if not in_child(lambda: interrupt(step), action):  # noqa: B023
                assert examine(fault) == "new"
                break
            outcomes[f"{fault} {label}"].append(examine(fault))


def interrupt_save(path, outcomes):
    def reset():
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        save(OLD, path)

    def examine(fault):
        assert fault == "kill" or list(path.parent.iterdir()) == [path]
        return name_of(load(path))

    sweep(path.suffix, reset, lambda: save(NEW, path), examine, outcomes)


def interrupt_shards(folder, overwrite, outcomes):
    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        if overwrite:
            write_shards({"x": OLD}, folder, 2)

    def write(overwrite=overwrite):
        write_shards({"x": NEW}, folder, 2, overwrite=overwrite)

    def read():
        return name_of(next(iter(ShardLoader(folder, 10, shuffle=False, prefetch=0)))["x"])

    def examine(fault):
        found = read() if (folder / "index.json").exists() else "none"
        write(overwrite=found != "none")  # whatever is left, running again finishes the job
        assert read() == "new"
        assert len(list(folder.glob("[!.]*"))) == 4
        return found

    sweep("replacing" if overwrite else "fresh", reset, write, examine, outcomes)


if __name__ == "__main__":
    outcomes, root = defaultdict(list), Path(sys.argv[2])
    if sys.argv[1] == "save":
        for suffix in (".pt", ".safetensors"):
            interrupt_save(root / f"file{suffix}", outcomes)
    else:
        for overwrite in (False, True):
            interrupt_shards(root / "set", overwrite, outcomes)
    print(json.dumps(outcomes))
