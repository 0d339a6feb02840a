"""Marks the function that writes each answer."""

from typing import Any

from djl_python.request_io import RequestOutput, TextGenerationOutput, Token

__all__ = ["RequestOutput", "TextGenerationOutput", "Token", "output_formatter"]


def output_formatter(function: Any) -> Any:
    function.is_output_formatter = True
    return function
