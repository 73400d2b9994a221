"""An imported model: reading the user's ONNX file, running it as the reference, and giving it a bundle's interface."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError
from onnx import TensorProto, external_data_helper, helper

from reid_fast.core.errors import ReidError
from reid_fast.core.types import MODALITIES, Codes, Modality, Pixels, Size, Vectors
from reid_fast.embedder import Embedder
from reid_fast.export import rewrites
from reid_fast.export.editing import Rewriter, replace_input
from reid_fast.export.ranges import bytes_per_image
from reid_fast.export.trace import to_model
from reid_fast.formats.bundle import EMBEDDINGS, HEAD, IMAGES, MAX_BATCH, SOURCE, Bundle, Precision
from reid_fast.formats.imported import MAX_SIDE, MIN_SIDE, PRESETS, ImportedConfig, Normalisation
from reid_fast.runtime.backends.cpu.onnx_runtime import OnnxRuntimeSession
from reid_fast.runtime.backends.cpu.widen import widen
from reid_fast.runtime.fp16 import after_the_last_products
from reid_fast.runtime.parity import Probes, compare

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2_000_000_000  # with its external data; protobuf holds no more
MAX_DIMENSION = 65_536
_BODY = "network"  # the stage of every node that is not in the head
_TRIAL_BATCH = 7
_FP32_ONLY = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear", "If", "Loop", "Scan"}


@dataclass(frozen=True)
class ImportOptions:
    """What an ONNX file does not say about itself.

    Args:
        normalisation: How the network takes its pixels. It is never guessed.
        size: The input's height and width, if the file leaves them open.
        output: The name of the output that is the embedding, if there are several.
        modalities: What the network is to be used for. It gets an infrared picture as three equal channels.
    """

    normalisation: Normalisation | None = None
    size: Size | None = None
    output: str | None = None
    modalities: tuple[Modality, ...] = ()


class _Input(NamedTuple):
    name: str
    dtype: np.dtype
    batch: int | None  # None, here and in `size`, where the file leaves the axis open
    size: tuple[int | None, int | None]
    channels_last: bool


class Converted(NamedTuple):
    graph: gs.Graph  # in fp32, with a bundle's input and output
    bytes_per_image: int
    max_batch: int


class ImportedModel(Embedder):
    """The user's own graph, fed by NumPy, with none of this package's rewrites. Every engine is checked against it.

    Args:
        file: Where `model` came from.
        model: As `read_model` gives it.
        config: Its settings.
        modalities: What it is to be used for.
    """

    backend = "source"

    def __init__(
        self, file: Path, model: onnx.ModelProto, config: ImportedConfig, modalities: Sequence[Modality]
    ) -> None:
        self.folder, self.config, self.serialised = file, config, model.SerializeToString()
        self._model, self._input = widen(model), _describe_input(file, model)
        self._session = OnnxRuntimeSession(self._model)
        # An open batch gets one image at a time, in case the graph takes statistics over its batch.
        self._batch = self._input.batch or 1
        shape = self._run(np.full((1, *config.size, 3), 128, np.uint8)).shape
        dimension = math.prod(shape) // self._batch
        is_one_vector_each = [side for side in shape if side > 1] in ([self._batch, dimension], [dimension])
        if not is_one_vector_each or dimension > MAX_DIMENSION:
            raise ReidError(
                f"{file} gives {config.output} the shape {list(shape)}, which is not one vector for each image. "
                "Export a re-identification network in eval mode, with its pooling."
            )
        super().__init__(config.size, dimension, modalities, self._batch)

    @classmethod
    def from_file(cls, file: Path, options: ImportOptions) -> "ImportedModel":
        model = read_model(file)
        size = _checked_size(file, _describe_input(file, model), options.size)
        outputs = [output.name for output in model.graph.output]
        output = options.output or (outputs[0] if len(outputs) == 1 else None)
        if output not in outputs:
            raise ReidError(f"The outputs of {file} are {', '.join(outputs)}. Name the embedding with --output.")
        if options.normalisation is None:
            raise ReidError(
                f"{file} does not say how it takes its pixels, and a wrong guess would lose accuracy unnoticed. Give "
                f"--preset {'|'.join(PRESETS)}, or --channels and --scale with any --mean and --std."
            )
        modalities = [name for name in MODALITIES if name in (options.modalities or ["visible"])]
        config = ImportedConfig(*size, **options.normalisation._asdict(), output=str(output))
        return cls(file, model, config, modalities)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "ImportedModel":
        config, file = bundle.manifest.model, bundle.file(SOURCE)
        assert isinstance(config, ImportedConfig)
        return cls(file, read_model(file), config, bundle.modalities)

    @property
    def checksum(self) -> str:
        return self.config.checksum(hashlib.sha256(self.serialised).hexdigest())

    def _run(self, pixels: Pixels) -> Vectors:
        config = self.config
        values = ((pixels[..., ::-1] if config.channels == "bgr" else pixels) - np.array(config.mean)) / config.std
        if self._input.dtype == np.uint8 and (any(config.mean) or set(config.std) != {1}):
            raise ReidError(f"{self.folder} takes uint8 pixels. Give --scale 255, with no --mean or --std.")
        values = np.resize(values, (self._batch, *values.shape[1:]))  # repeats the images, to fill a fixed batch
        values = values if self._input.channels_last else values.transpose(0, 3, 1, 2)
        return self._session.run({self._input.name: np.ascontiguousarray(values, self._input.dtype)})[config.output]

    def _forward(self, pixels: Pixels, codes: Codes) -> Vectors:
        vectors = self._run(pixels).reshape(self._batch, -1)[: len(pixels)].astype(np.float32)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not np.isfinite(lengths).all():
            raise ReidError(f"{self.folder} gives embeddings that are not finite. Check its --preset or --scale.")
        return vectors / np.maximum(lengths, 1e-12)

    def convert(self, probes: Probes, precision: Precision) -> Converted:
        """The fastest form of the graph that gives the reference's embeddings of `probes`, whatever the batch."""
        fixed = self._graph(self._batch)
        if precision != "fp32" and (obstacles := _FP32_ONLY.intersection(node.op for node in fixed.nodes)):
            raise ReidError(
                f"{self.folder} has {min(obstacles)} nodes, so its precision cannot be changed. "
                f"Build without --{precision}, or export it in fp32 with no control flow."
            )
        need = bytes_per_image(fixed) // self._batch
        for graph, max_batch in self._forms(fixed):
            graph = self._with_bundle_interface(graph)
            if _gives_the_same(graph, probes, min(max_batch, _TRIAL_BATCH)):
                if max_batch < MAX_BATCH:
                    logger.warning(
                        f"{self.folder} works at a batch of {max_batch} only. Export it with an open batch for speed."
                    )
                return Converted(graph, need, max_batch)
        raise ReidError(
            f"The embeddings of {self.folder} are all alike, or depend on the other images in the batch or on chance. "
            "Check its --preset or --scale, and that it was exported in eval mode with its trained weights."
        )

    def _forms(self, fixed: gs.Graph) -> Iterator[tuple[gs.Graph, int]]:
        """Each with its largest batch."""
        yield rewrites.with_open_batch(rewrites.streamlined(fixed)), MAX_BATCH
        if self._input.batch is None:
            yield self._graph(rewrites.BATCH), MAX_BATCH
        yield fixed, self._batch

    def _graph(self, batch: int | str) -> gs.Graph:
        shape = [batch, *self.size, 3] if self._input.channels_last else [batch, 3, *self.size]
        return rewrites.folded(self._model, self._input.name, shape, self.config.output)

    def _with_bundle_interface(self, graph: gs.Graph) -> gs.Graph:
        """A copy that takes any number of uint8 RGB images, and gives unit vectors. A fixed batch is padded."""
        graph, config = graph.copy(), self.config
        for index, tensor in enumerate(graph.tensors().values()):  # so that no name clashes with ours
            tensor.name = f"t{index}" if tensor.name else ""
        for index, node in enumerate(graph.nodes):
            node.name = f"{_BODY}/{node.op}_{index}"
        # The pooling and normalisation at the end cost little, and often need fp32, as GeM's third power does.
        for node in after_the_last_products(graph):
            node.name = node.name.replace(_BODY, HEAD, 1)
        (own_input,), (own_output,), add = graph.inputs, graph.outputs, Rewriter(graph).add
        images = gs.Variable(IMAGES, np.dtype(np.uint8), [rewrites.BATCH, *self.size, 3])

        x = add("Cast", "preprocess/Cast", [images], to=TensorProto.FLOAT)
        is_fixed = own_input.shape[0] != rewrites.BATCH
        if is_fixed:
            count = add("Shape", "preprocess/Shape", [images], np.int64, end=1)
            rows = add("Mod", "preprocess/Mod", [np.arange(self._batch), count], np.int64)
            x = add("Gather", "preprocess/Fill", [x, rows])
        x = add("Transpose", "preprocess/Transpose", [x], perm=[0, 3, 1, 2])
        if config.channels == "bgr":
            x = add("Gather", "preprocess/Reverse", [x, np.array([2, 1, 0])], axis=1)
        if any(config.mean):
            x = add("Sub", "preprocess/Sub", [x, np.array(config.mean, np.float32).reshape(1, 3, 1, 1)])
        if set(config.std) != {1}:
            x = add("Mul", "preprocess/Mul", [x, 1 / np.array(config.std, np.float32).reshape(1, 3, 1, 1)])
        if own_input.shape[1] != 3:
            x = add("Transpose", "preprocess/ChannelsLast", [x], perm=[0, 2, 3, 1])
        if own_input.dtype != np.float32:
            to = helper.np_dtype_to_tensor_dtype(np.dtype(own_input.dtype))
            x = add("Cast", "preprocess/OwnType", [x], own_input.dtype, to=to)
        replace_input(own_input, x)

        y = own_output
        if y.dtype != np.float32:
            y = add("Cast", f"{HEAD}/Cast", [y], to=TensorProto.FLOAT)
        y = add("Reshape", f"{HEAD}/Reshape", [y, np.array([-1, self.dimension])])
        if is_fixed:
            y = add("Slice", f"{HEAD}/Slice", [y, np.array([0]), count, np.array([0])])
        length = add("ReduceL2", f"{HEAD}/ReduceL2", [y, np.array([1])])
        y = add("Div", f"{HEAD}/Div", [y, add("Max", f"{HEAD}/Max", [length, np.array([[1e-12]], np.float32)])])
        y.name, y.shape = EMBEDDINGS, [rewrites.BATCH, self.dimension]
        graph.inputs, graph.outputs = [images], [y]
        return graph.cleanup().toposort()


def _gives_the_same(graph: gs.Graph, probes: Probes, batch: int) -> bool:
    """In the reverse of the reference's order, so that each image has other companions in its batch."""
    probes = probes[::-1]
    batches = [probes[:1], *probes[1:].batches(batch)]
    try:
        session = OnnxRuntimeSession(to_model(graph))
        vectors = np.concatenate([session.run(part.inputs)[EMBEDDINGS] for part in batches])
    except ReidError as error:
        logger.debug(f"A form of the imported graph does not run: {error}")
        return False
    return vectors.shape == probes.embeddings.shape and compare(vectors, probes, "fp32", "cpu", "generated").passed


def read_model(file: Path) -> onnx.ModelProto:
    """With any external data inside it, and without the exporter's notes, which hold local paths."""
    too_large = ReidError(f"{file} has over {MAX_FILE_BYTES:,} bytes with its weights. Export a smaller network.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node:
        raise ReidError(f"{file} is not a whole ONNX file. Export the network to ONNX, or copy it again.")
    external = [tensor for tensor in model.graph.initializer if external_data_helper.uses_external_data(tensor)]
    sizes = (math.prod(t.dims) * helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in external)
    if file.stat().st_size + sum(sizes) > MAX_FILE_BYTES:
        raise too_large
    try:
        onnx.load_external_data_for_model(model, str(file.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ReidError(
            f"{file} keeps its weights in another file, which cannot be read ({error}). Copy that file beside it."
        ) from error
    for tensor in model.graph.initializer:  # so that a file's checksum is the same with its weights inside or beside it
        tensor.ClearField("data_location")
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return model


def _describe_input(file: Path, model: onnx.ModelProto) -> _Input:
    weights = {tensor.name for tensor in model.graph.initializer}  # old files list these as inputs too
    inputs = [tensor for tensor in model.graph.input if tensor.name not in weights]
    if len(inputs) != 1:
        names = ", ".join(tensor.name for tensor in inputs) or "none"
        raise ReidError(f"The inputs of {file} are {names}. Export it with the images as its only input.")
    kind = inputs[0].type.tensor_type
    shape = [side.dim_value if side.dim_value > 0 else None for side in kind.shape.dim]
    if len(shape) != 4 or (shape[1] == 3) == (shape[3] == 3):
        sides = " x ".join(str(side or "?") for side in shape) or "unknown"
        raise ReidError(f"The input of {file} has the shape {sides}. Export it for N x 3 x H x W or N x H x W x 3.")
    if (shape[0] or 1) > MAX_BATCH:
        raise ReidError(f"{file} has a fixed batch of {shape[0]}. Export it with an open one, or up to {MAX_BATCH}.")
    channels_last = shape[3] == 3
    size = (shape[1], shape[2]) if channels_last else (shape[2], shape[3])
    return _Input(inputs[0].name, helper.tensor_dtype_to_np_dtype(kind.elem_type), shape[0], size, channels_last)


def _checked_size(file: Path, own: _Input, asked: Size | None) -> Size:
    height, width = asked or own.size
    if height is None or width is None:
        raise ReidError(f"{file} leaves its input's size open. Give the one it was trained at, as in --size 256x128.")
    if any(fixed not in (None, side) for fixed, side in zip(own.size, (height, width), strict=True)):
        fixed_size = "x".join(str(side or "?") for side in own.size)
        raise ReidError(f"{file} takes {fixed_size} pictures, not {height}x{width}. Leave --size out, or correct it.")
    if not MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise ReidError(f"An input of {height}x{width} is no crop. Use sides from {MIN_SIDE} to {MAX_SIDE} pixels.")
    return height, width
