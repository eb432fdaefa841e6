"""The devices that tests run on. As a script, it says which are missing.

STOOK_TEST_DEVICES lists them (by default all three), and STOOK_TEST_MISSING=fail makes one that
is missing an error. "cuda" is a GPU if there is one, else the shim.
"""

import ctypes
import functools
import os
import shutil

import numpy as np
import pytest

import stook
from stook.runtime.gpu import registry
from stook.runtime.gpu.driver import DeviceError

NAMES = os.environ.get("STOOK_TEST_DEVICES", "cpu,opencl,cuda").split(",")


def missing(reason):
    (pytest.fail if os.environ.get("STOOK_TEST_MISSING") == "fail" else pytest.skip)(reason)


@functools.cache
def shim():
    """The stand-in for NVIDIA's driver; None where there is a real one, or no compiler."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        from tests import cuda_shim

        return cuda_shim.install() if shutil.which("g++") else None
    return None


@functools.cache
def why_missing(name):
    try:
        if name.startswith("cuda"):
            shim()
        registry.open_device("tests", name)
    except DeviceError as error:
        return str(error)
    return None


def require(name):
    if why_missing(name):
        missing(why_missing(name))
    return name


def read(array, device):
    """A result as an ndarray, once it is known to have stayed on `device`."""
    assert (type(array), array.device) == (stook.Array, device)
    return np.asarray(array)


def put(rng, values, device):
    """The same values on a device, in a random layout."""
    values = np.asarray(values)
    if rng.random() < 0.5:
        return stook.asarray(values.copy(), device=device)
    steps, order = rng.choice([1, 1, 2, -1], values.ndim), rng.permutation(values.ndim)
    shape = np.array(values.shape, int) * np.abs(steps)
    larger = np.zeros(shape[order], values.dtype).transpose(np.argsort(order))
    key = (*(slice(None, None, int(step)) for step in steps), ...)
    larger[key] = values
    return stook.asarray(larger, device=device)[key]


if __name__ == "__main__":
    for name in NAMES:
        if why_missing(name):
            print(f"Tests on {name} will be skipped: {why_missing(name)}")
