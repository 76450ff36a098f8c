import sys

import kserve
import uvicorn
from gcn import INPUTS, OUTPUTS, predict
from kserve.model_server import app
from kserve.protocol.rest.server import RESTServer


class GCN(kserve.Model):
    def get_input_types(self):
        return INPUTS

    def get_output_types(self):
        return [OUTPUTS[self.name]]

    def predict(self, payload, headers=None):
        result = predict(self.name, **{tensor.name: tensor.as_numpy() for tensor in payload.inputs})
        output = kserve.InferOutput(**OUTPUTS[self.name] | {"shape": list(result.shape), "data": result})
        return kserve.InferResponse(payload.id or "", self.name, [output])


server = kserve.ModelServer(enable_grpc=False)
for name in OUTPUTS:
    model = GCN(name)
    model.ready = True
    server.register_model(model)
# ModelServer.start would listen on every interface.
RESTServer("", server.dataplane, server.model_repository_extension, 0).create_application()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False)
