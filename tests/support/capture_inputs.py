"""The smallest inputs that a backend can capture a function of."""

from typing import NamedTuple

import torch


class Inputs(NamedTuple):
    x: torch.Tensor
