import asyncio
import sys

from gcn import INPUTS, OUTPUTS, predict
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class GCN(MLModel):
    async def predict(self, payload):
        inputs = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        output = NumpyCodec.encode_output(OUTPUTS[self.name]["name"], predict(self.name, **inputs))
        return InferenceResponse(model_name=self.name, outputs=[output])


async def main():
    ports = {"http_port": int(sys.argv[1]), "grpc_port": 0, "metrics_endpoint": None}
    server = MLServer(Settings(host="127.0.0.1", parallel_workers=0, debug=False, **ports))
    await server.start(
        [
            ModelSettings(name=name, implementation=GCN, inputs=INPUTS, outputs=[o])
            for name, o in OUTPUTS.items()
        ]
    )


asyncio.run(main())
