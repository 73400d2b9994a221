"""A detector's ONNX network, run at one size on any back end."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from reid_fast.core.errors import ReidError
from reid_fast.formats.bundle import Precision
from reid_fast.runtime.backends import BACKENDS, BackendName, choose
from reid_fast.runtime.backends.base import Backend
from reid_fast.runtime.cache import short_hash
from reid_fast.runtime.contest import hold_contest, winner
from reid_fast.runtime.engine import Session, Tensors
from reid_fast.runtime.int8 import with_signed_activations, without_quantisation

logger = logging.getLogger(__name__)

# Whether a faster session's outputs (second) show the same people as the exact ones (first). None if nobody is there.
Agree = Callable[[Tensors, Tensors], bool | None]

INPUTS_TO_COMPARE = 16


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
    """A back end may offer faster sessions than the exact one, as TensorRT does in fp16 and OpenVINO in bf16. Only
    real pictures can show whether those find the same people. So the exact session runs until it has seen people in
    enough inputs, all are then compared on those inputs, and the fastest that agrees is kept and remembered for this
    machine.

    Args:
        model: The network. Its inputs are fixed to the shapes of `example`, in place.
        example: An array for each input, by name.
        backend: Where to run it.
        agree: Compares two sessions' outputs for one input.
        threads: The most CPU threads to compute with. By default, every core that the process may use.
        int8: The same network with unsigned int8 activations, as a further candidate. It is changed like `model`.
        probes: Inputs that show people. With them, the sessions are compared at once.
        precision: Of `model`, if it has passed a check in fp16, or in int8 on a CPU. A GPU rounds int8 differently,
            so there it has to agree with its own form in fp32 again.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        example: Tensors,
        backend: BackendName,
        agree: Agree,
        threads: int | None = None,
        int8: onnx.ModelProto | None = None,
        probes: Iterable[Tensors] = (),
        precision: Precision = "fp32",
    ) -> None:
        _fix_input_shapes(model, example)
        chosen = backend_for_onnx(backend)
        if precision == "int8" and chosen.uses_gpu:
            model, int8, precision = without_quantisation(model), model, "fp32"
        self._openers, self._winners = chosen.sessions(model, threads, precision)
        self._contest = "session"
        if int8:
            _fix_input_shapes(int8, example)
            openers = chosen.sessions(with_signed_activations(int8) if chosen.uses_gpu else int8, threads).openers
            self._openers["int8"] = list(openers.values())[-1]  # with any float layers in fp16
            self._contest = short_hash(int8.SerializeToString())
        self._exact, self._agree = next(iter(self._openers)), agree
        self._with_people: list[tuple[Tensors, Tensors]] = []  # inputs, and the exact outputs for them

        remembered = self._winners.get(self._contest)
        self._in_use = remembered if remembered in self._openers else self._exact
        self._sessions = {self._in_use: self._openers[self._in_use]()}
        if remembered is None:
            self._open_rivals()
        for session in self._sessions.values():  # whatever is slow the first time happens before the first frame
            session.run(example)
        if len(self._sessions) > 1:
            self._with_people = [(probe, _copy(self._sessions[self._exact].run(probe))) for probe in probes]
            if self._with_people:
                self._decide()

    def _open_rivals(self) -> None:
        for name in list(self._openers)[1:]:
            try:
                self._sessions[name] = self._openers[name]()
            except ReidError as error:
                logger.warning(f"The detector's {name} graph is not used: {error}")
        all_rivals_failed = len(self._openers) > 1 and len(self._sessions) == 1
        if all_rivals_failed:
            self._keep(self._exact)

    def run(self, inputs: Tensors) -> Tensors:
        """The outputs by name, for inputs of the example's shapes."""
        outputs = self._sessions[self._in_use].run(inputs)
        if self._in_use != self._exact and not _all_finite(outputs):
            logger.warning(f"The detector overflowed in {self._in_use}, and runs in {self._exact} from now on.")
            self._keep(self._exact)
            return self.run(inputs)
        is_undecided = len(self._sessions) > 1
        if is_undecided and self._agree(outputs, outputs) is not None:
            self._with_people.append((_copy(inputs), _copy(outputs)))
            if len(self._with_people) == INPUTS_TO_COMPARE:
                self._decide()
        return outputs

    def _decide(self) -> None:
        candidates = hold_contest({name: partial(self._trial, session) for name, session in self._sessions.items()})
        for candidate in candidates:
            logger.info(f"Detector: {candidate}")
        self._keep(winner(candidates) or self._exact)

    def _trial(self, session: Session) -> float:
        durations = []
        for inputs, expected in self._with_people:
            start = time.perf_counter()
            outputs = session.run(inputs)
            durations.append(time.perf_counter() - start)
            if not (_all_finite(outputs) and self._agree(expected, outputs)):
                raise ReidError(f"it does not find the same people as {self._exact}.")
        return 1e3 * float(np.median(durations))

    def _keep(self, name: str) -> None:
        kept = self._sessions.pop(name, None) or self._openers[name]()
        self.close()
        self._sessions, self._in_use, self._with_people = {name: kept}, name, []
        self._winners.remember(self._contest, name)

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()


def _fix_input_shapes(model: onnx.ModelProto, example: Tensors) -> None:
    for tensor in model.graph.input:
        if tensor.name in example:
            shape = tensor.type.tensor_type.shape
            del shape.dim[:]
            for side in example[tensor.name].shape:
                shape.dim.add().dim_value = side


def _all_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(tensor).all() for tensor in tensors.values())


def _copy(tensors: Tensors) -> Tensors:
    return {name: tensor.copy() for name, tensor in tensors.items()}
