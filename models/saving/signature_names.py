"""Names for a signature's inputs. Columns may be called anything, but these must be plain identifiers."""

import keyword
import re
from collections.abc import Iterable

import tensorflow as tf


def signature_names(keys: Iterable[str]) -> dict[str, str]:
    """Return each key's name in a signature: the key itself wherever TensorFlow allows that.

    Punctuation is replaced as TensorFlow replaces it in a call, so such a key works there as it is.
    """
    names: dict[str, str] = {}
    taken = set()  # TensorFlow ignores case when it looks for repeats
    for key in sorted(keys, key=lambda key: (_identifier(key) != key, key)):
        name = _identifier(key)
        while name.lower() in taken:
            name += "_"
        taken.add(name.lower())
        names[key] = name
    return names


def with_signature_names(specs: dict[str, tf.TensorSpec]) -> dict[str, tf.TensorSpec]:
    """Return the specs under the same keys, named for a signature."""
    names = signature_names(specs)
    return {key: tf.TensorSpec(spec.shape, spec.dtype, names[key]) for key, spec in specs.items()}


def _identifier(key: str) -> str:
    name = re.sub(r"[^\x00-\x7f]", lambda letter: f"u{ord(letter[0]):04x}", re.sub(r"\W", "_", key))
    if keyword.iskeyword(name) or name == "self":
        return name + "_"
    return name if name[:1].isalpha() else "arg_" + name
