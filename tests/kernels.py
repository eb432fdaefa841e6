"""Runs a kernel of a test's own on the CPU."""

import numpy as np

from stook.ir import Buffer, Step
from stook.runtime.cpu.native import native
from stook.runtime.cpu.script import assemble


def as_step(kernel, arguments, **options):
    """The step, and the arrays that stand for its buffers."""
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    slots = iter(range(len(arrays)))
    given = [Buffer(next(slots)) if isinstance(a, np.ndarray) else a for a in arguments]
    return Step.of(kernel, *given, work=0, **options), arrays


def launch(kernel, *arguments, groups=1):
    """Whether it ran without failing."""
    step, arrays = as_step(kernel, arguments, groups=groups)
    return native().launch(assemble([step]), *arrays) == 0
