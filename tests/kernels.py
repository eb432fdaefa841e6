"""Runs a kernel of a test's own."""

import numpy as np

from stook.ir import Buffer, Step
from stook.runtime.cpu import script
from stook.runtime.gpu import registry


def as_step(kernel, arguments, **options):
    """The step, and the arrays that stand for its buffers."""
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    slots = iter(range(len(arrays)))
    given = [Buffer(next(slots)) if isinstance(a, np.ndarray) else a for a in arguments]
    return Step.of(kernel, *given, work=0, **options), arrays


def launch(kernel, *arguments, groups=1):
    """Whether it ran without failing."""
    step, arrays = as_step(kernel, arguments, groups=groups)
    return script.launcher([step])(*arrays) == 0


def launch_on(device, kernel, *arguments, groups=1):
    """The same on any device, with its largest work-groups. The arrays are copied both ways."""
    queue = registry.open_device("test", device)
    if queue is None:
        return launch(kernel, *arguments, groups=groups)
    size = queue.kernels.target.group_size
    step, arrays = as_step(kernel, arguments, groups=groups, group_size=size)
    return run_on(queue, [step], arrays)


def run_on(queue, steps, arrays):
    blocks = [queue.pool.allocator(array.nbytes)() for array in arrays]
    for block, array in zip(blocks, arrays, strict=True):
        queue.upload(block.memory, array.reshape(-1).view(np.uint8))
    program, words = queue.scripts.assemble("test", [step for step in steps if step.groups])
    queue.run(
        program, np.array(words, np.int64), [(block.memory, 0) for block in blocks], LookupError
    )
    try:
        for block, array in zip(blocks, arrays, strict=True):
            queue.download(array.reshape(-1).view(np.uint8), block.memory)
    except LookupError:
        return False
    return True
