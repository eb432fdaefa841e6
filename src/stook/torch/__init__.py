"""Runs PyTorch's own indexing operators on stook's kernels, in unchanged code."""

from stook.torch.switch import disable, enable

__all__ = ["disable", "enable"]
