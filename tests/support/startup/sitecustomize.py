"""Every Python process that a test starts runs this first, as this folder is on its PYTHONPATH.

Importing torch, transformers and MLflow makes over half a million objects that never die. Walking
them, during the imports and again at exit, is two fifths of the time of a short process.
"""

import atexit
import gc

_THRESHOLDS = gc.get_threshold()
_rounds_left = 5  # a server uses these up as it imports, and then collects as usual


def _freeze_imports(phase, info):
    global _rounds_left
    if phase == "start" and _rounds_left and info["generation"] < 2:
        gc.freeze()
        _rounds_left -= 1
        if not _rounds_left:
            gc.set_threshold(*_THRESHOLDS)


gc.set_threshold(100_000)
gc.callbacks.append(_freeze_imports)
atexit.register(gc.freeze)
