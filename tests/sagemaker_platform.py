"""Stands in for SageMaker's runtime API, in front of one container."""

import re
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
PASSED_ON = ("Content-Type", "Accept", ATTRIBUTES, "X-Amzn-SageMaker-Inference-Id", "X-Amzn-SageMaker-Target-Model")


@contextmanager
def runtime_client(container, models=None):
    """`container` is an HTTP client. `models` is the folder that a multi-model endpoint loads from."""

    class Platform(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            headers = {name: self.headers[name] for name in PASSED_ON if name in self.headers}
            route = load(headers[PASSED_ON[-1]]) if models else "/invocations"
            with container.stream("POST", route, content=body, headers=headers) as answer:
                streams = self.path.endswith("-response-stream") and answer.is_success
                self.send_response(200 if answer.is_success else 424)
                self.send_header(ATTRIBUTES, answer.headers.get(ATTRIBUTES, ""))
                self.send_header(
                    "X-Amzn-SageMaker-Content-Type" if streams else "Content-Type",
                    answer.headers.get("content-type", ""),
                )
                if not answer.is_success:
                    self.send_header("X-Amzn-ErrorType", "ModelError")
                self.end_headers()
                for data in answer.iter_bytes(7 if streams else None):  # Parts need not be lines.
                    self.wfile.write(payload_part(data) if streams else data)

    def load(target):
        name = re.sub(r"\W", "", target)
        assert container.post("/models", json={"model_name": name, "url": str(models / target)}).status_code in (
            200,
            409,
        )
        return f"/models/{name}/invoke"

    with ThreadingHTTPServer(("127.0.0.1", 0), Platform) as platform:
        threading.Thread(target=platform.serve_forever, daemon=True).start()
        try:
            yield boto3.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{platform.server_port}")
        finally:
            platform.shutdown()


def payload_part(data):
    """One message of AWS's event stream."""
    fields = {b":message-type": b"event", b":event-type": b"PayloadPart"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value for name, value in fields.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))
