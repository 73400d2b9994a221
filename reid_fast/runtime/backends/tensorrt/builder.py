"""Building a TensorRT engine from an ONNX graph.

The graph carries the precision and the network is strongly typed, which is one path for TensorRT 10.3 to 11.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from reid_fast.core.errors import ReidError
from reid_fast.core.files import staged

SINGLE, BATCHED = 0, 1  # the optimisation profiles of a graph with an open batch
OPEN_AXIS = -1  # TensorRT's size for an axis that the graph leaves open
_TUNED_BATCH = 8


def build_plan(
    trt: Any,
    logger: Any,
    model: bytes,
    max_batch: int,
    workspace: int,
    timings: Path | None = None,
    configure: Callable[[Any], None] | None = None,
) -> bytes:
    """The serialised engine.

    Args:
        trt: The `tensorrt` module, or another with its builder API.
        logger: That module's logger.
        model: The serialised ONNX graph.
        max_batch: The largest batch, if the graph leaves that axis open.
        workspace: The most bytes of temporary GPU memory that a layer may use.
        timings: A file that keeps the measured speed of each layer's algorithms, which shortens later builds.
        configure: Is called with the builder's configuration, last of all.
    """
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model):
        causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise ReidError(f"TensorRT {trt.__version__} rejects the graph ({causes}). Use TensorRT 10.3 or later.")

    config = builder.create_builder_config()
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if inputs[0].shape[0] == OPEN_AXIS:
        # Each profile has the smallest batch, the one to tune for, and the largest.
        for batches in ((1, 1, 1), (1, min(_TUNED_BATCH, max_batch), max_batch)):
            profile = builder.create_optimization_profile()
            for tensor in inputs:
                profile.set_shape(tensor.name, *[(batch, *tuple(tensor.shape)[1:]) for batch in batches])
            config.add_optimization_profile(profile)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and too coarse for what the graph keeps in fp32
    if timings:
        cache = config.create_timing_cache(timings.read_bytes() if timings.is_file() else b"")
        if cache is None or not config.set_timing_cache(cache, False):
            config.set_timing_cache(config.create_timing_cache(b""), False)
    if configure:
        configure(config)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ReidError(
            "TensorRT could not build the engine; its log above has the cause. If memory ran out, "
            "close other programs or build the bundle with a smaller --max-batch."
        )
    if timings:
        with staged(timings) as draft:
            draft.write_bytes(bytes(config.get_timing_cache().serialize()))
    return bytes(plan)
