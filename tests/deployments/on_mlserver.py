import asyncio
import sys

from gcn import GCN
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse

gcn = GCN()


def output(name, array):
    if array.dtype == object:
        return StringCodec.encode_output(name, [text.decode() for text in array], use_bytes=False)
    return NumpyCodec.encode_output(name, array)


class Served(MLModel):
    async def predict(self, payload):
        inputs = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        outputs = [output(*each) for each in gcn.predict(self.name, inputs).items()]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def main():
    ports = {"http_port": int(sys.argv[1]), "grpc_port": 0, "metrics_endpoint": None}
    server = MLServer(Settings(host="127.0.0.1", parallel_workers=0, debug=False, **ports))
    await server.start(
        [
            ModelSettings(name=name, implementation=Served, inputs=inputs, outputs=outputs)
            for name, (inputs, outputs) in gcn.layouts.items()
        ]
    )


asyncio.run(main())
