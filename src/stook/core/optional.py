"""Libraries that only some functions need."""

from __future__ import annotations

import importlib
from typing import Any


def needed_by(name: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{name}: this needs {package}; pip install {package}") from error
