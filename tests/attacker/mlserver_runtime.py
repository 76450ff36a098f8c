"""A GCN for MLServer, which imports this file in its own environment. It needs numpy, and not torch."""

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class GCN(MLModel):
    async def load(self):
        self.weights = dict(np.load(self.settings.parameters.uri))
        return True

    async def predict(self, payload):
        inputs = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        logits = self.logits(inputs["x"], *inputs["edge_index"])
        name = self.settings.outputs[0].name
        output = NumpyCodec.encode_output(name, logits.argmax(1) if name == "labels" else logits)
        return InferenceResponse(model_name=self.name, outputs=[output])

    def logits(self, x, sources, targets):
        adjacency = np.zeros((len(x), len(x)), np.float32)
        np.add.at(adjacency, (targets, sources), 1)
        np.fill_diagonal(adjacency, 1)
        scale = adjacency.sum(1) ** -0.5
        adjacency *= np.outer(scale, scale)

        def layer(depth, h):
            prefix = f"encoder.convs.{depth}"
            return adjacency @ (h @ self.weights[f"{prefix}.lin.weight"].T) + self.weights[f"{prefix}.bias"]

        return layer(1, layer(0, x).clip(min=0))
