"""The functions that torch_scatter builds from its scatters. The arguments are `scatter`'s."""

from torch import Tensor

from stook.torch.torch_scatter import rows


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each group's standard deviation; 0 for a group of fewer than two.

    >>> torch_scatter.scatter_std(src, index)
    tensor([1.4142, 0.0000, 0.0000])

    Args:
        unbiased: Whether to divide by the count minus 1 (Bessel's correction), or by the count.
    """
    return rows.deviations(src, index, dim, out, dim_size, unbiased)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """The log of each group's sum of exponentials; 0 for an empty group.

    >>> torch_scatter.scatter_logsumexp(src, index)
    tensor([3.1269, 0.0000, 4.0000])
    """
    return rows.log_sums(src, index, dim, out, dim_size)


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each group.

    >>> torch_scatter.scatter_softmax(src, index)
    tensor([0.1192, 0.8808, 1.0000])
    """
    return rows.normalised(src, index, dim, dim_size, False)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The log of the softmax within each group.

    >>> torch_scatter.scatter_log_softmax(src, index)
    tensor([-2.1269, -0.1269,  0.0000])
    """
    return rows.normalised(src, index, dim, dim_size, True)
