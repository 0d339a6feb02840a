"""KServe's v2 inference protocol, with the binary tensors that Triton's client sends by default."""

import io
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.contracts.errors import HeadraceError, InvalidRequestError
from headrace.dialects.body_limits import FOR_MEDIA
from headrace.dialects.call import HttpCall
from headrace.dialects.parsing import quote, read_fields, read_object

ROUTE = "/v2/infer"

_JSON_LENGTH = "inference-header-content-length"
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


class _Output(Struct):
    name: str
    parameters: dict[str, Any] = {}


class _Input(_Output, kw_only=True):
    shape: list[Annotated[int, Meta(ge=0)]]
    datatype: str
    data: list[Any] | None = None


class Body(Struct):
    inputs: Annotated[list[_Input], Meta(min_length=1)]
    outputs: list[_Output] = []
    parameters: dict[str, Any] = {}
    id: str | None = None


class Inference:
    def __init__(self, call: HttpCall, model_version: str | None) -> None:
        stated = call.header(_JSON_LENGTH)
        length = int(stated) if stated.isdecimal() and len(stated) < 10 else len(call.body)
        self._body = read_fields(read_object(call.body[:length], FOR_MEDIA), Body)
        binary = io.BytesIO(call.body[length:])
        self.inputs = [_read_tensor(tensor, binary) for tensor in self._body.inputs]
        self.input_names = [tensor.name for tensor in self._body.inputs]
        head = {"model_name": call.model_name, "model_version": model_version, "id": self._body.id}
        self._head = {name: value for name, value in head.items() if value}

    def answer(self, arrays: list[NDArray[Any]], names: list[str] | None = None) -> tuple[dict[str, str], bytes]:
        """Returns the headers and body. The request's `outputs` pick from the model's `names`, or else go by order."""
        wanted = self._body.outputs or [_Output(name) for name in names or (f"output{n}" for n in range(len(arrays)))]
        if names and {output.name for output in wanted} <= {*names}:
            arrays = [arrays[names.index(output.name)] for output in wanted]
        if len(wanted) != len(arrays):
            raise InvalidRequestError(f"`outputs` names {len(wanted)} tensors, and the model gave {len(arrays)}.")
        if others := [array.dtype for array in arrays if array.dtype not in _DATATYPES]:
            raise ValueError(f"A tensor must hold numbers, not {others[0]}.")
        outputs, binary = [], []
        for output, array in zip(wanted, arrays, strict=True):
            entry = {"name": output.name, "datatype": _DATATYPES[array.dtype], "shape": array.shape}
            if output.parameters.get("binary_data", self._body.parameters.get("binary_data_output")):
                binary.append(array.tobytes())
                outputs.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
            else:
                outputs.append(entry | {"data": array.ravel().tolist()})
        text = msgspec.json.encode({**self._head, "outputs": outputs})
        if not binary:
            return {"content-type": "application/json"}, text
        return {"content-type": "application/octet-stream", _JSON_LENGTH: str(len(text))}, b"".join([text, *binary])


def describe_error(error: HeadraceError) -> tuple[int, dict[str, Any]]:
    return 400 if isinstance(error, InvalidRequestError) else 500, {"error": str(error)}


def _read_tensor(given: _Input, binary: io.BytesIO) -> NDArray[Any]:
    if given.datatype not in _DTYPES:
        raise InvalidRequestError(f"`datatype` must be one of {', '.join(_DTYPES)}, not {quote(given.datatype)}.")
    dtype = _DTYPES[given.datatype]
    try:
        if given.data is None:
            return np.frombuffer(binary.read(given.parameters.get("binary_data_size", 0)), dtype).reshape(given.shape)
        if np.array(given.data).dtype.kind not in ("biuf" if dtype.kind == "f" or not given.data else "biu"):
            raise ValueError(f"its values are not all {given.datatype}")
        return np.array(given.data, dtype).reshape(given.shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidRequestError(f"The input {quote(given.name)} cannot be read: {error}.") from error
