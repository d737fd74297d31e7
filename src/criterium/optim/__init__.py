"""Optimisers, with Torch7's options and update rules.

>>> import numpy as np
>>> weights = np.array([1.0, 2.0])
>>> SGD(0.5).step(weights, np.array([1.0, -1.0]))
>>> weights
array([0.5, 2.5])
"""

from .base import Optimizer
from .rules import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Optimizer", "RMSprop"]
__dir__ = __all__.copy
