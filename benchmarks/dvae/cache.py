"""Each run's figures are kept in a file, so that the experiments can be done a few at a time."""

import functools
import json
import time
from pathlib import Path

from shieldkit.audit.encoding import plain
from shieldkit.files import atomic_write

FOLDER = Path("build/dvae")


def kept(run):
    """Decorate a function of names and numbers. `.peek(...)` gives None for a run not yet made."""

    def path(*arguments):
        return FOLDER / ("_".join(map(str, (run.__name__, *arguments))) + ".json")

    def peek(*arguments):
        return json.loads(file.read_text()) if (file := path(*arguments)).exists() else None

    def store(figures, *arguments):
        FOLDER.mkdir(parents=True, exist_ok=True)
        with atomic_write(path(*arguments)) as file:
            file.write(json.dumps(plain(figures)).encode())

    @functools.wraps(run)
    def once(*arguments):
        if peek(*arguments) is None:
            start = time.process_time()
            store(run(*arguments), *arguments)
            print(path(*arguments).stem, f"{time.process_time() - start:.0f} s", flush=True)
        return peek(*arguments)

    once.peek, once.store = peek, store
    return once
