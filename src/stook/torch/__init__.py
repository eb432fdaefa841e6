"""Runs unchanged PyTorch code on stook's kernels: `enable`, and the back end of `torch.compile`.

Importing it also lets `torch.export.load` open programs that call stook.
"""

from typing import TYPE_CHECKING, Any

from stook.torch import saved_programs
from stook.torch.compiler.reports import report
from stook.torch.switch import disable, enable

if TYPE_CHECKING:
    from stook.torch.optimizers import SparseAdam as SparseAdam

__all__ = ["disable", "enable", "report"]

saved_programs.install()


def __getattr__(name: str) -> Any:
    """`SparseAdam` derives from PyTorch's, which may not be installed."""
    if name != "SparseAdam":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stook.torch.optimizers import SparseAdam

    return SparseAdam
