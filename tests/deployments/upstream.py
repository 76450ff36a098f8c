"""A stand-in for another server, in this process: any function of tensors, which can be made to fail."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from tests.faults.standin import listening, reply

import gmlaas
from gmlaas_shared.protocol import codec


@dataclass
class StandIn:
    answer: object  # outputs by name, from inputs by name
    inputs: list
    routes: dict = field(default_factory=dict)  # replies that replace the usual ones, by a path's last part
    needs: dict = field(default_factory=dict)  # headers
    path: str = "/v2/models/m"
    url: str = ""
    received: list = field(default_factory=list)  # the inputs of each inference

    def respond(self, request):
        if any(request.headers[name] != value for name, value in self.needs.items()):
            return reply({"message": "Forbidden"}, 403)
        if (last := request.path.rpartition("/")[2]) in self.routes:
            return self.routes[last]() if callable(self.routes[last]) else self.routes[last]
        if request.path == f"{self.path}/infer":
            return self.infer(request)
        documents = {"/v2": {"extensions": ["binary_tensor_data"]}, self.path: {"inputs": self.inputs}}
        return reply(documents[request.path]) if request.path in documents else reply({}, 404)

    def infer(self, request):
        length = request.headers[codec.HEADER_LENGTH]
        given = tensors_in(request.body, int(length or len(request.body)))
        self.received.append(given)
        for each in self.inputs:
            tensor = given.get(each["name"])
            fits = tensor is not None and tensor.ndim == len(each["shape"])
            if not (
                fits and all(want in (-1, has) for want, has in zip(each["shape"], tensor.shape, strict=True))
            ):
                return reply({"error": f"{each['name']} is missing or misshapen"}, 400)
            if codec.DATATYPES[tensor.dtype] != each["datatype"]:
                return reply({"error": f"{each['name']} has another type"}, 400)
        if self.inputs and len(given) > len(self.inputs):
            return reply({"error": "there is an unknown input"}, 400)
        return message(self.answer(given), binary=length is not None)


def tensors_in(body, offset):
    """Of any number of dimensions, which gmlaas's own codec does not read."""
    tensors = {}
    for entry in json.loads(body[:offset])["inputs"]:
        dtype, size = codec.DTYPES[entry["datatype"]], entry.get("parameters", {}).get("binary_data_size", 0)
        data = entry["data"] if "data" in entry else np.frombuffer(body[offset : offset + size], dtype)
        tensors[entry["name"]], offset = np.array(data, dtype).reshape(entry["shape"]), offset + size
    return tensors


def message(outputs, binary):
    entries, blobs = [], []
    for name, array in outputs.items():
        datatype = {"b": "BOOL", "U": "BYTES"}.get(array.dtype.kind) or codec.DATATYPES[array.dtype]
        entry = {"name": name, "datatype": datatype, "shape": array.shape}
        if binary:
            blobs.append(array.tobytes())
            entries.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            entries.append(entry | {"data": array.ravel().tolist()})
    head = json.dumps({"outputs": entries}).encode()
    return reply(head + b"".join(blobs), **({"Inference_Header_Content_Length": len(head)} if binary else {}))


@contextmanager
def standing_in(answer, inputs, **options):
    server = StandIn(answer, inputs, **options)
    with listening(server.respond) as listener:
        server.url = listener.url
        yield server


def logits_of(victim):
    """A victim's network as a function of arrays by name."""
    model = gmlaas.load_model(victim).requires_grad_(False)
    return lambda given: model(**{name: torch.from_numpy(np.array(given[name])) for name in given}).numpy()
