"""Tells whether writable memory that `Array.host` lent out can still be reached."""

from __future__ import annotations

import sys

from stook.core.arrays import resident


class Loan:
    """NumPy cannot make existing slices read-only, but reference counts show that there are some.

    A slice refers to the view's base. A tensor or a memoryview refers to the view itself.
    """

    def __init__(self, array: resident.Resident) -> None:
        self.view = resident.on_host(array).view()
        self._holders, self._slices = self._counts()

    def _counts(self) -> tuple[int, int]:
        return sys.getrefcount(self.view), sys.getrefcount(self.view.base)

    def end(self) -> bool:
        """Makes the view read-only. Returns `is_open()`."""
        self.view.flags.writeable = False
        if self._counts()[0] <= self._holders + 1:  # only the name after `as`, which is harmless
            self._holders = sys.maxsize
        return self.is_open()

    def is_open(self) -> bool:
        holders, slices = self._counts()
        return holders > self._holders or slices > self._slices
