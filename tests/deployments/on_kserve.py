import sys

import kserve
import uvicorn
from gcn import GCN
from kserve.model_server import app
from kserve.protocol.rest.server import RESTServer

gcn = GCN()


class Served(kserve.Model):
    def get_input_types(self):
        return gcn.layouts[self.name][0]

    def get_output_types(self):
        return gcn.layouts[self.name][1]

    def predict(self, payload, headers=None):
        results = gcn.predict(self.name, {tensor.name: tensor.as_numpy() for tensor in payload.inputs})
        outputs = [
            kserve.InferOutput(**each | {"shape": list(result.shape), "data": result})
            for each, result in zip(self.get_output_types(), results.values(), strict=True)
        ]
        return kserve.InferResponse(payload.id or "", self.name, outputs)


server = kserve.ModelServer(enable_grpc=False)
for name in gcn.layouts:
    model = Served(name)
    model.ready = True
    server.register_model(model)
# ModelServer.start would listen on every interface.
RESTServer("", server.dataplane, server.model_repository_extension, 0).create_application()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False)
