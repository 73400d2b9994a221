"""A detector's ONNX network, run at one size on any back end."""

import copy
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from reid_fast.core.errors import ReidError
from reid_fast.core.types import Size
from reid_fast.formats.bundle import Precision
from reid_fast.runtime.backends import BACKENDS, BackendName, choose
from reid_fast.runtime.backends.base import Backend
from reid_fast.runtime.cache import short_hash
from reid_fast.runtime.engine import Session, Tensors
from reid_fast.runtime.int8 import with_signed_activations, without_quantisation
from reid_fast.runtime.session_contest import Agree, OpenSession, SessionContest, SessionPool

logger = logging.getLogger(__name__)

UNPADDED_SIZE = "unpadded size"  # a further output, if the network saw only so many of its input's rows and columns
INPUTS_BEFORE_CONTEST = 8  # on a CPU, where a few photos would not repay the opening of other sessions
_SMALL_INPUT = 100_000  # values; on fewer, a network with probes is too quick to repay another runtime's start


def read_onnx(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise ReidError(f"There is no file {path}. Give an ONNX detector, or get one with: reid-fast detector")
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ReidError(f"{path} is not a whole ONNX file ({error}). Export or copy it again.") from error
    if not model.graph.node:
        raise ReidError(f"{path} is not a whole ONNX file (it has no graph). Export or copy it again.")
    return model


def backend_for_onnx(name: BackendName) -> Backend:
    """`cuda` runs re-identification networks only, and stands for `auto` here."""
    able = [backend.name for backend in BACKENDS.values() if backend.runs_any_onnx]
    chosen = choose(name if name in able else "auto", among=able)
    if name == "cuda" and not chosen.uses_gpu:
        logger.warning("The detector runs on the CPU. Install TensorRT to run it on the GPU.")
    return chosen


class OnnxNetwork:
    """Runs on the fastest session that finds the same people as the exact one, which a `SessionContest` picks.

    A GPU offers fp16 and int8 sessions. A CPU offers each runtime and bf16, for the network as it is and for a trimmed
    form: simplified, and without the input's padding. Several threads may run a network on a CPU at once.

    Args:
        model: The network. Its inputs are fixed to the shapes of `example`, in place.
        example: An array for each input, by name.
        backend: Where to run it.
        agree: Compares two sessions' outputs for one input.
        threads: The most CPU threads that one call computes with. By default, every core that the process may use.
        int8: The same network with unsigned int8 activations, as a further candidate. It is changed like `model`.
        probes: Inputs that show people. With them, the sessions are compared at once.
        precision: Of `model`, if it has passed a check in fp16, or in int8 on a CPU. A GPU rounds int8 differently,
            so there it has to agree with its own form in fp32 again.

    Attributes:
        example_outputs: The outputs for `example`.
        simplify: Takes needless work out of a copy of the graph, for the trimmed form. It is set afterwards, as only
            `example_outputs` show what kind of detector this is.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        example: Tensors,
        backend: BackendName,
        agree: Agree,
        threads: int | None = None,
        int8: onnx.ModelProto | None = None,
        probes: Iterable[Tensors] | None = None,
        precision: Precision = "fp32",
    ) -> None:
        _fix_input_shapes(model, example)
        self._backend = backend_for_onnx(backend)
        if precision == "int8" and self._backend.uses_gpu:
            model, int8, precision = without_quantisation(model), model, "fp32"
        self._model, self._example, self._agree, self._threads = model, example, agree, threads
        self._openers, self._winners = self._backend.sessions(model, threads, precision)
        if probes is not None and not self._backend.uses_gpu:
            self._openers = self._worth_opening_at_once(self._openers)
        self._subject = "session" if self._backend.uses_gpu else f"on {threads or 'all'} threads"
        if int8:
            self._add_int8(int8)
        self.simplify: Callable[[onnx.ModelProto], None] | None = None
        self._inputs_seen: Counter[Size | None] = Counter()
        self._contests: dict[Size | None, SessionContest] = {}  # by the size of the input without its padding
        self._lock = threading.Lock()

        exact = next(iter(self._openers))
        shared = self._exact = SessionPool(self._openers[exact])
        self._openers[exact] = lambda: shared  # by every contest
        if self._backend.uses_gpu or probes is not None or self._has_winner(None):
            self._contests[None] = self._new_contest(None)
            self.example_outputs = self._contests[None].prepare(example, probes or ())
        else:
            self.example_outputs = self._exact.run(example)

    def run(self, inputs: Tensors, unpadded: Size | None = None) -> Tensors:
        """The outputs by name.

        Args:
            inputs: Of the example's shapes.
            unpadded: If the picture is padded below or to its right, a height and width that hold all of it.
        """
        size = None if self._backend.uses_gpu else unpadded
        with self._lock:
            self._inputs_seen[size] += 1
            is_due = self._inputs_seen[size] > INPUTS_BEFORE_CONTEST or self._has_winner(size)
            if is_due and size not in self._contests:
                self._contests[size] = self._new_contest(size)
            session = self._contests.get(size) or self._contests.get(None) or self._exact
        return session.run(inputs)

    def close(self) -> None:
        for session in (self._exact, *self._contests.values()):
            session.close()

    def _add_int8(self, int8: onnx.ModelProto) -> None:
        _fix_input_shapes(int8, self._example)
        if self._backend.uses_gpu:
            openers = self._backend.sessions(with_signed_activations(int8), self._threads).openers
            self._openers["int8"] = list(openers.values())[-1]  # with any float layers in fp16
            self._subject = short_hash(int8.SerializeToString())
            return
        exact, *_ = self._openers.items()  # no other session in floats could beat int8
        rivals = self._worth_opening_at_once(self._backend.sessions(int8, self._threads, "int8").openers)
        self._openers = dict([exact]) | {f"int8 {name}": opener for name, opener in rivals.items()}
        self._subject = f"{short_hash(int8.SerializeToString())} {self._subject}"

    def _worth_opening_at_once(self, openers: dict[str, OpenSession]) -> dict[str, OpenSession]:
        """Of a CPU's sessions, those that the first frame may wait for: the default runtime's, and perhaps the next."""
        is_small = sum(array.size for array in self._example.values()) < _SMALL_INPUT
        return dict(list(openers.items())[: 1 if is_small else 2])

    def _contest_name(self, unpadded: Size | None) -> str:
        return self._subject if unpadded is None else f"{self._subject}, unpadded to {unpadded}"

    def _has_winner(self, unpadded: Size | None) -> bool:
        return self._winners.get(self._contest_name(unpadded)) is not None

    def _new_contest(self, unpadded: Size | None) -> SessionContest:
        openers = self._openers | (self._trimmed_openers(unpadded) if unpadded else {})
        return SessionContest(openers, self._agree, self._winners, self._contest_name(unpadded))

    def _trimmed_openers(self, size: Size) -> dict[str, OpenSession]:
        model = copy.deepcopy(self._model)
        if self.simplify:
            self.simplify(model)
        _fix_input_shapes(model, _cut_to(size, self._example))
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        openers = self._backend.sessions(model, self._threads).openers
        return {f"trimmed {name}": partial(_Unpadded, opener, size) for name, opener in openers.items()}


class _Unpadded(Session):
    """Runs a network on the top left corner of its input. A network that has its size built in fails here."""

    def __init__(self, open_session: OpenSession, size: Size) -> None:
        try:
            self._session, self._size = open_session(), size
        except ReidError as error:
            raise ReidError("the network takes no other size than its own.") from error

    def run(self, inputs: Tensors) -> Tensors:
        return {**self._session.run(_cut_to(self._size, inputs)), UNPADDED_SIZE: np.array(self._size)}

    def close(self) -> None:
        self._session.close()


def _cut_to(size: Size, inputs: Tensors) -> Tensors:
    """With this height and width for each input that is a picture."""
    height, width = size
    return {
        name: np.ascontiguousarray(array[:, :, :height, :width]) if array.ndim == 4 else array
        for name, array in inputs.items()
    }


def _fix_input_shapes(model: onnx.ModelProto, example: Tensors) -> None:
    for tensor in model.graph.input:
        if tensor.name in example:
            shape = tensor.type.tensor_type.shape
            del shape.dim[:]
            for side in example[tensor.name].shape:
                shape.dim.add().dim_value = side
