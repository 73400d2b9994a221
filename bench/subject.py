"""A run under test, with what the benchmarks need of it, each made once."""

import time
from functools import cached_property

import reid_fast
from reid_fast.core.types import modality_codes
from reid_fast.data.layouts import read_dataset
from reid_fast.data.preprocess import preprocess_batch
from reid_fast.data.runs import data_of
from reid_fast.evaluation.protocols import samples_of, score
from reid_fast.export.build import Options, build_bundle
from reid_fast.runtime.parity import Probes


class Subject:
    """`data` is the set to test on, or None for the run's own. What is built goes to `scratch`, unless it is there."""

    def __init__(self, run, data, scratch):
        self.run, self.data, self.name = run, data or data_of(run), run.folder.name
        self.build_seconds, self.scratch, self._vectors = {}, scratch, {}

    @cached_property
    def dataset(self):
        return read_dataset(self.data, self.run.recipe.trial)

    @cached_property
    def reference(self):
        """The run in PyTorch, which every engine is compared with."""
        return reid_fast.load(self.run.folder)

    @cached_property
    def truth(self):
        """Every test image, with the reference's embedding."""
        return self.kept("truth", self._embed_test_images)

    def _embed_test_images(self):
        samples = samples_of(self.dataset.protocols)
        modalities = [sample.modality for sample in samples]
        pixels = preprocess_batch([sample.path for sample in samples], self.reference.size, modalities)
        codes = modality_codes(modalities)
        return Probes(pixels, codes, self.reference.embed_pixels(pixels, codes))

    def kept(self, name, make):
        """The probes that `make` gives, stored under this name."""
        path = self.scratch / f"{name}.safetensors"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            make().save(path)
        return Probes.load(path)

    def scores(self, vectors):
        """Under the data set's first protocol."""
        return score(self.dataset.protocols, vectors)[0]

    def bundle(self, precision):
        if not (self.scratch / precision).exists():
            start = time.perf_counter()
            build_bundle(self.run.folder, self.scratch / precision, Options(precision, "cpu", self.data))
            self.build_seconds[precision] = time.perf_counter() - start
        return self.scratch / precision

    def engine(self, precision):
        return reid_fast.load(self.bundle(precision), "cpu")

    def vectors(self, precision):
        """The `cpu` engine's embedding of every test image."""
        if precision not in self._vectors:
            self._vectors[precision] = self.engine(precision).embed_pixels(self.truth.images, self.truth.modality)
        return self._vectors[precision]
