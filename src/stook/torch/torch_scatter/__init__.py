"""The functions of the torch_scatter package, with nothing to build for each version of PyTorch.

To serve code that imports the original, put this module in `sys.modules["torch_scatter"]`.
"""

from torch import Tensor

from stook.core.public import complete_docstrings
from stook.torch.torch_scatter import rows
from stook.torch.torch_scatter.composite import scatter_log_softmax as scatter_log_softmax
from stook.torch.torch_scatter.composite import scatter_logsumexp as scatter_logsumexp
from stook.torch.torch_scatter.composite import scatter_softmax as scatter_softmax
from stook.torch.torch_scatter.composite import scatter_std as scatter_std

__version__ = "2.1.2"  # of the interface


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the entries of `src` that share an `index` along `dim`.

    >>> torch_scatter.scatter(src, index, reduce="max").tolist()
    [3.0, 0.0, 4.0]
    """
    return rows.reduced(src, index, dim, out, dim_size, reduce)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each group's sum.

    >>> torch_scatter.scatter_sum(src, index).tolist()
    [4.0, 0.0, 4.0]
    """
    return rows.reduced(src, index, dim, out, dim_size, "sum")


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each group's product.

    >>> torch_scatter.scatter_mul(src, index).tolist()
    [3.0, 1.0, 4.0]
    """
    return rows.reduced(src, index, dim, out, dim_size, "mul")


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each group's mean; that of integers is rounded down.

    >>> torch_scatter.scatter_mean(src, index).tolist()
    [2.0, 0.0, 4.0]
    """
    return rows.reduced(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's least entry and its first position, or 0 and the number of positions.

    >>> torch_scatter.scatter_min(src, index)
    (tensor([1., 0., 4.]), tensor([0, 3, 2]))
    """
    return rows.extremes(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's greatest entry and its first position, or 0 and the number of positions.

    >>> torch_scatter.scatter_max(src, index)
    (tensor([3., 0., 4.]), tensor([1, 3, 2]))
    """
    return rows.extremes(src, index, dim, out, dim_size, "max")


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter` along the last axis of `index`.

    >>> torch_scatter.segment_coo(src, index, reduce="max").tolist()
    [3.0, 0.0, 4.0]
    """
    return rows.reduced(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_sum` along the last axis of `index`.

    >>> torch_scatter.segment_sum_coo(src, index).tolist()
    [4.0, 0.0, 4.0]
    """
    return scatter_sum(src, index, index.dim() - 1, out, dim_size)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_mean` along the last axis of `index`.

    >>> torch_scatter.segment_mean_coo(src, index).tolist()
    [2.0, 0.0, 4.0]
    """
    return scatter_mean(src, index, index.dim() - 1, out, dim_size)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_min` along the last axis of `index`.

    >>> torch_scatter.segment_min_coo(src, index)
    (tensor([1., 0., 4.]), tensor([0, 3, 2]))
    """
    return scatter_min(src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_max` along the last axis of `index`.

    >>> torch_scatter.segment_max_coo(src, index)
    (tensor([3., 0., 4.]), tensor([1, 3, 2]))
    """
    return scatter_max(src, index, index.dim() - 1, out, dim_size)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce each run of consecutive entries of `src`, along the last axis of `indptr`.

    >>> torch_scatter.segment_csr(src, torch.tensor([0, 2, 3]), reduce="max").tolist()
    [3.0, 4.0]

    Args:
        reduce: "sum" or "add", "mean", "min" or "max". An empty run gives 0.
    """
    return rows.reduced_runs(src, indptr, out, reduce)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each run's sum.

    >>> torch_scatter.segment_sum_csr(src, torch.tensor([0, 2, 3])).tolist()
    [4.0, 4.0]
    """
    return rows.reduced_runs(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each run's mean; that of integers is rounded down.

    >>> torch_scatter.segment_mean_csr(src, torch.tensor([0, 2, 3])).tolist()
    [2.0, 4.0]
    """
    return rows.reduced_runs(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each run's least entry and its first position, or 0 and the number of positions.

    >>> torch_scatter.segment_min_csr(src, torch.tensor([0, 2, 3]))
    (tensor([1., 4.]), tensor([0, 2]))
    """
    return rows.extremes_of_runs(src, indptr, out, "min")


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each run's greatest entry and its first position, or 0 and the number of positions.

    >>> torch_scatter.segment_max_csr(src, torch.tensor([0, 2, 3]))
    (tensor([3., 4.]), tensor([1, 2]))
    """
    return rows.extremes_of_runs(src, indptr, out, "max")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Each position gets its group's entry of `src`: the transpose of `segment_sum_coo`.

    >>> torch_scatter.gather_coo(src, index).tolist()
    [1.0, 1.0, 4.0]

    Args:
        src: An entry for each group.
    """
    return rows.gathered(src, index, out)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each position gets its run's entry of `src`: the transpose of `segment_sum_csr`.

    >>> torch_scatter.gather_csr(src, torch.tensor([0, 2, 2, 3])).tolist()
    [1.0, 1.0, 4.0]

    Args:
        src: An entry for each run.
    """
    return rows.gathered_runs(src, indptr, out)


scatter_add, segment_add_coo, segment_add_csr = scatter_sum, segment_sum_coo, segment_sum_csr

complete_docstrings(
    [each for name, each in globals().items() if name.startswith(("scatter", "segment", "gather"))],
    setup=(
        ">>> import torch\n"
        ">>> from stook.torch import torch_scatter\n"
        ">>> src, index = torch.tensor([1.0, 3.0, 4.0]), torch.tensor([0, 0, 2])"
    ),
    src="The entries to reduce.",
    index="Each entry's group. With several axes it has the first ones of `src`, and broadcasts.",
    indptr="Run i is the entries from indptr[..., i] to indptr[..., i + 1].",
    dim="The axis of `src` along which the groups lie.",
    out="A tensor for the result. In a reduction by `index`, its values take part.",
    dim_size="The number of groups; by default, one more than the largest index.",
    reduce='"sum" or "add", "mul", "mean", "min" or "max". An empty group gives 0 (1 for "mul").',
    eps="Has no effect: the result is accurate without it.",
)
