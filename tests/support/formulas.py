"""The optimizers' published formulas in NumPy, in float64, for one row at a time."""

import keras
import numpy as np

o = keras.optimizers
OPTIMIZERS = {
    "sgd": lambda: o.SGD(0.1),
    "momentum": lambda: o.SGD(0.1, momentum=0.9),
    "nesterov": lambda: o.SGD(0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "adagrad": lambda: o.Adagrad(0.1, initial_accumulator_value=0.3, epsilon=0.01),
    "adam": lambda: o.Adam(0.1, beta_1=0.8, beta_2=0.9, epsilon=0.01),
    "amsgrad": lambda: o.Adam(0.1, beta_2=0.5, amsgrad=True),
    "adamw": lambda: o.AdamW(0.1, weight_decay=0.2),
    "rmsprop": lambda: o.RMSprop(0.1, rho=0.8, epsilon=0.01),
    "rmsprop_momentum": lambda: o.RMSprop(0.1, momentum=0.5),
    "rmsprop_centered": lambda: o.RMSprop(0.1, centered=True),
    "rmsprop_both": lambda: o.RMSprop(0.1, momentum=0.5, centered=True),
    "ftrl": lambda: o.Ftrl(0.1, l1_regularization_strength=0.5, l2_regularization_strength=0.1),
    "ftrl_power": lambda: o.Ftrl(
        0.1, learning_rate_power=-0.3, l2_shrinkage_regularization_strength=0.2, beta=0.4
    ),
}


def update_row(opt, w, g, slots, t):
    """The row after step number `t`. `slots` is the row's own dict, changed in place."""
    rate = float(opt.learning_rate)
    w = w * (1 - rate * (opt.weight_decay or 0))

    def average(name, value, decay):
        slots[name] = decay * slots.get(name, 0) + (1 - decay) * value
        return slots[name]

    if isinstance(opt, o.SGD):
        v = slots["v"] = opt.momentum * slots.get("v", 0) - rate * g
        return w + (opt.momentum * v - rate * g if opt.nesterov else v)
    if isinstance(opt, o.Adagrad):
        slots["n"] = slots.get("n", opt.initial_accumulator_value) + g**2
        return w - rate * g / np.sqrt(slots["n"] + opt.epsilon)
    if isinstance(opt, o.Adam):
        m, v = average("m", g, opt.beta_1), average("v", g**2, opt.beta_2)
        if opt.amsgrad:
            v = slots["most"] = np.maximum(slots.get("most", 0), v)
        return w - rate * np.sqrt(1 - opt.beta_2**t) / (1 - opt.beta_1**t) * m / (np.sqrt(v) + opt.epsilon)
    if isinstance(opt, o.RMSprop):
        variance = average("v", g**2, opt.rho) - opt.centered * average("m", g, opt.rho) ** 2
        slots["step"] = opt.momentum * slots.get("step", 0) + rate * g / np.sqrt(variance + opt.epsilon)
        return w - slots["step"]
    before = slots.get("n", opt.initial_accumulator_value)
    after = slots["n"] = before + g**2
    power, l1 = -opt.learning_rate_power, opt.l1_regularization_strength
    shrunk = g + 2 * opt.l2_shrinkage_regularization_strength * w
    z = slots["z"] = slots.get("z", 0) + shrunk - (after**power - before**power) / rate * w
    scale = (opt.beta + after**power) / rate + 2 * opt.l2_regularization_strength
    return np.where(np.abs(z) > l1, (np.sign(z) * l1 - z) / scale, 0)
