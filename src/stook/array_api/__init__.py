"""The Python array API standard, version 2024.12, on `stook.Array`: no `linalg`, and no `fft`.

>>> xp = stook.array_api
>>> xp.unique_counts(xp.asarray([3, 1, 3])).counts
stook.Array([1, 2], dtype=int64, device='cpu')
"""

import math as _math

from stook.array_api.creation import *  # noqa: F403
from stook.array_api.dtypes import *  # noqa: F403
from stook.array_api.dtypes import DTYPES as _DTYPES
from stook.array_api.elementwise import *  # noqa: F403
from stook.array_api.manipulation import *  # noqa: F403
from stook.array_api.order import *  # noqa: F403
from stook.array_api.statistics import *  # noqa: F403
from stook.core.public import complete_docstrings as _complete_docstrings

__array_api_version__ = "2024.12"
e, inf, nan, pi, newaxis = _math.e, _math.inf, _math.nan, _math.pi, None

bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64 = list(_DTYPES.values())[:9]
float32, float64, complex64, complex128 = list(_DTYPES.values())[9:]

_complete_docstrings(
    [each for each in globals().values() if "array_api." in getattr(each, "__module__", "")],
    setup=">>> xp = stook.array_api",
    x="The input array.",
    x1="The first operand.",
    x2="The second operand, which broadcasts with the first.",
    arrays="The input arrays.",
    axis="The axis to work along. Negative axes count from the end.",
    copy="True always copies, None only where needed, and False raises `ValueError` instead.",
    correction="What is subtracted from the number of elements: 1 gives the sample variance.",
    descending="Whether the largest comes first.",
    device="The result's device. By default it follows the input, or the arrays that it meets.",
    dtype="The result's dtype. By default it follows the input, or else is float64.",
    fill_value="The value of every element.",
    include_initial="Whether the result begins with the total of no elements.",
    indices="Integer positions along `axis`. Negative ones count from the end.",
    k="The diagonal: 0 is the main one, and positive ones are above it.",
    keepdims="Whether reduced axes stay, with size 1.",
    shape="The size of each axis of the result.",
    stable="Has no effect: sorts are always stable.",
    type="A dtype, or an array that has it.",
)
# For `help`, which otherwise hides what was imported. Type checkers follow the imports themselves.
globals()["__all__"] = [n for n in dir() if n[0] != "_" and type(globals()[n]) is not type(_math)]
