"""Serving exports in a process that has only TensorFlow."""

import sys
from concurrent.futures import ThreadPoolExecutor


def serve_all(requests):
    """For each `name: (folder, inputs)`, the default signature's outputs, which eight threads agree on."""
    import tensorflow as tf

    answers = {}
    for name, (folder, inputs) in requests.items():
        loaded = tf.saved_model.load(str(folder))
        signature = loaded.signatures["serving_default"]
        specs = signature.structured_input_signature[1]
        tensors = {key: tf.constant(inputs[key], spec.dtype) for key, spec in specs.items()}
        with ThreadPoolExecutor(8) as threads:
            first, *others = threads.map(lambda _: signature(**tensors), range(16))  # noqa: B023
        assert all((other[key].numpy() == first[key].numpy()).all() for other in others for key in first)
        answers[name] = {key: value.numpy() for key, value in first.items()}
    assert not any(module.startswith("martlet") for module in sys.modules)
    return answers
