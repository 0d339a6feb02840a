"""Marks the function that reshapes each request."""

from typing import Any

SAGEMAKER_ADAPTER_IDENTIFIER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


def input_formatter(function: Any) -> Any:
    function.is_input_formatter = True
    return function
