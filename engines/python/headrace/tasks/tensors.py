"""Runs an ONNX file that takes and returns plain tensors."""

from pathlib import Path
from typing import Any

import numpy as np

from headrace.backends.onnx.session import dtype_of, open_session
from headrace.checkpoints.files import find_onnx
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.plan import Share
from headrace.contracts.settings import Settings
from headrace.contracts.tasks import TENSORS
from headrace.contracts.turns import checkpoint
from headrace.dialects import kserve
from headrace.dialects.body_limits import FOR_MEDIA
from headrace.dialects.call import HttpCall
from headrace.dialects.djl.ndlist import write_ndlist
from headrace.dialects.parsing import media_type
from headrace.tasks.batching import Encoded, Work, read_inputs

_Tensors = dict[str, Any]


class Tensors:
    """Each request runs alone, because a graph need not keep the rows of its first axis apart."""

    tokenizer = None
    uses_own_threads = True

    def __init__(self, weights: str, settings: Settings, share: Share) -> None:
        self.model = open_session(find_onnx(Path(weights), settings) or Path(weights), share)
        self._dtypes = {node.name: dtype_of(node) for node in self.model.get_inputs()}
        self._names = [node.name for node in self.model.get_outputs()]

    def read(self, call: HttpCall) -> Work:
        if call.route == kserve.ROUTE:
            request = kserve.Inference(call, None)
            given = dict(zip(request.input_names, request.inputs, strict=True))
            feed = self._feed(given if given.keys() == self._dtypes.keys() else request.inputs)
            return Work([feed], lambda results: Encoded(*request.answer([*results[0].values()], self._names)))
        inputs, _ = read_inputs(call, TENSORS, FOR_MEDIA)
        if media_type(call.header("content-type")).startswith(("tensor/", "application/x-npy")):
            headers = {"content-type": "tensor/ndlist"}
            return Work([self._feed(inputs)], lambda results: Encoded(headers, write_ndlist(results[0].values())))
        return Work([self._feed(inputs if isinstance(inputs, dict) else [inputs])], lambda results: results[0])

    def run(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        checkpoint()
        try:
            return [dict(zip(self._names, self.model.run(None, feed), strict=True)) for feed in items]
        except Exception as error:  # The library's errors have no common base.
            raise InvalidRequestError(" ".join(str(error).split())) from error

    def _feed(self, given: _Tensors | list[Any]) -> _Tensors:
        named = given if isinstance(given, dict) else dict(zip(self._dtypes, given, strict=False))
        if named.keys() != self._dtypes.keys() or len(given) != len(named):
            raise InvalidRequestError(f"The model's inputs are: {', '.join(self._dtypes)}.", "inputs")
        return {name: np.asarray(named[name], dtype) for name, dtype in self._dtypes.items()}
