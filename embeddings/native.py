"""The native library: its TensorFlow ops, and its C functions with the structs that they take."""

import ctypes
import os
from importlib import resources
from typing import Any

import tensorflow as tf

MOST_DIM = 1 << 16
TICKETS = 256
KEY, MISSING, DEFAULT, PADDING = range(4)  # what stands at a position, beside or instead of a key
RECORDS, PENDING, WAITING, REMOVED, WAITING_REMOVED = range(5)  # the parts of a snapshot


class Initializer(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int32), ("center", ctypes.c_float), ("spread", ctypes.c_float))


class Settings(ctypes.Structure):
    _fields_ = (
        ("dim", ctypes.c_int32),
        ("has_text", ctypes.c_int32),
        ("algorithm", ctypes.c_int32),
        ("initial_accumulator", ctypes.c_float),
        ("initializer", Initializer),
        ("clock", ctypes.c_uint32),
        ("seed", ctypes.c_uint64),
        *((name, ctypes.c_int64) for name in ("step", "slot_step", "inserted", "evicted")),
        *((name, ctypes.c_int64) for name in ("min_count", "max_waiting", "max_size", "ttl_steps")),
        *((name, ctypes.c_int32) for name in ("policy", "value_type", "worker", "workers")),
    )


class Pointers(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in ("keys", "marks", "counters", "rows", "slots", "text")),
        ("text_size", ctypes.c_uint64),
    )


_path = str(resources.files("martlet.embeddings") / "libmartlet.so")
ops = tf.load_op_library(_path)
if not hasattr(ops, "martlet_lookup"):
    raise ImportError(f"Martlet's ops could not register with TensorFlow {tf.__version__}")
_library = ctypes.CDLL(_path)


def call(name: str, *arguments: Any) -> None:
    """Call a C function with integers by value and all else by reference, and raise its error."""
    function = getattr(_library, f"martlet_{name}")
    function.restype = ctypes.c_char_p
    error = function(*(ctypes.c_int64(a) if isinstance(a, int) else ctypes.byref(a) for a in arguments))
    if error == b"out of memory":
        raise MemoryError("There is no memory left for the table.")
    if error:
        raise ValueError(error.decode())


def follow_thread_setting() -> None:
    """Give the ops as many threads as TensorFlow gives its own."""
    asked = tf.config.threading.get_intra_op_parallelism_threads() or int(
        os.getenv("TF_NUM_INTRAOP_THREADS", 0)
    )
    call("set_threads", asked or len(os.sched_getaffinity(0)))
