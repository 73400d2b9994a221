"""Building a TensorRT engine from a bundle's ONNX graph.

The graph carries the precision and the network is strongly typed, which is one path for TensorRT 10.3 to 11.
"""

from collections.abc import Callable
from typing import Any

from reid_fast.errors import ReidError
from reid_fast.runtime.bundle import GRAPH, Bundle

_TUNED_BATCH = 8


def build_plan(trt: Any, logger: Any, bundle: Bundle, configure: Callable[[Any], None] | None = None) -> bytes:
    """The serialised engine. `trt` is the `tensorrt` module, or another with its builder API."""
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(bundle.file(GRAPH).read_bytes()):
        causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise ReidError(f"TensorRT {trt.__version__} rejects the graph ({causes}). Use TensorRT 10.3 or later.")

    largest = bundle.manifest.max_batch
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        shapes = [(batch, *tuple(tensor.shape)[1:]) for batch in (1, min(_TUNED_BATCH, largest), largest)]
        profile.set_shape(tensor.name, *shapes)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and too coarse for what the graph keeps in fp32
    if configure:
        configure(config)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ReidError(
            "TensorRT could not build the engine; its log above has the cause. If memory ran out, "
            "close other GPU programs or build the bundle with a smaller --max-batch."
        )
    return bytes(plan)
