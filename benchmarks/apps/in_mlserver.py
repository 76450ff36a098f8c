"""The MLServer runtime.

MLServer turns a numeric tensor into a Python list, even a raw one over gRPC, and its adaptive batching cannot
join graphs. So the runtime also takes a query packed into one BYTES element, which avoids both.
"""

import gc

import pybase64
from fastapi import Request, Response
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.handlers import custom_handler
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput

from benchmarks.apps.answering import Models
from benchmarks.apps.packing import unpack


class Runtime(MLModel):
    async def load(self) -> bool:
        self.models = Models()
        gc.freeze()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        if payload.inputs[0].datatype != "BYTES":
            query = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
            output = NumpyCodec.encode_output("labels", self.models.answer([query])[0])
        else:
            bodies = list(payload.inputs[0].data)
            rest = isinstance(bodies[0], str)
            queries = [unpack(pybase64.b64decode(body, validate=True) if rest else body) for body in bodies]
            encode = pybase64.b64encode_as_string if rest else bytes
            data = [encode(labels.data) for labels in self.models.answer(queries)]
            output = ResponseOutput(name="labels", datatype="BYTES", shape=[len(data), 1], data=data)
        return InferenceResponse(model_name=self.name, outputs=[output])

    @custom_handler(rest_path="/custom")  # type: ignore[untyped-decorator]
    async def custom(self, request: Request) -> Response:
        return Response(self.models.answer([unpack(await request.body())])[0].tobytes())
