"""Marks the function that reshapes each request."""

from typing import Any


def input_formatter(function: Any) -> Any:
    function.is_input_formatter = True
    return function
