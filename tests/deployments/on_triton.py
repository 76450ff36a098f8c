import sys

from gcn import GCN
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
from tritonclient.utils import triton_to_np_dtype

gcn = GCN()


def tensor(name, datatype, shape):
    return Tensor(name=name, dtype=triton_to_np_dtype(datatype), shape=tuple(shape))


def function_of(model):
    return lambda requests: [gcn.predict(model, each.data) for each in requests]


config = TritonConfig(
    http_address="127.0.0.1", http_port=int(sys.argv[1]), allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    for name, layout in gcn.layouts.items():
        inputs, outputs = ([tensor(**each) for each in tensors] for tensors in layout)
        triton.bind(name, function_of(name), inputs, outputs, config=ModelConfig(batching=False))
    triton.serve()
