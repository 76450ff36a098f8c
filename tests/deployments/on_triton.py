import sys

from gcn import INPUTS, OUTPUTS, predict
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
from tritonclient.utils import triton_to_np_dtype


def tensor(name, datatype, shape):
    return Tensor(name=name, dtype=triton_to_np_dtype(datatype), shape=tuple(shape))


def function_of(model):
    return lambda requests: [{OUTPUTS[model]["name"]: predict(model, **each.data)} for each in requests]


config = TritonConfig(
    http_address="127.0.0.1", http_port=int(sys.argv[1]), allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    for name, output in OUTPUTS.items():
        inputs = [tensor(**each) for each in INPUTS]
        triton.bind(name, function_of(name), inputs, [tensor(**output)], config=ModelConfig(batching=False))
    triton.serve()
