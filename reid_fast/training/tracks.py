"""A training set's unlinked tracks: describing them now and then, and keeping who they are taken to be."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse

from reid_fast.core.types import Codes, Pixels, Vectors
from reid_fast.core.vectors import unit
from reid_fast.data.dataset import Sample, SeenTogether, identities_of
from reid_fast.embedder import diverged
from reid_fast.models.network import Network
from reid_fast.training.joining import Indices, People, join, membership

MAX_TRACKS = 50_000  # each is compared with every other, which beyond this costs more than describing them
_ROUNDS = 8
_MIN_STEPS_PER_ROUND = 25  # fewer change the network too little to be worth describing every track again
_CROPS_PER_VIEW = 12  # more would hardly move a view's mean
_STRIPES = 8
_PRIOR_VIEWS = 1.0  # a camera's mean leans to its modality's by this weight, so that a lone track is not erased
_DOMINANT_SHARE = 0.1  # of a camera's variance. Directions that hold more than this are scaled down


class UnlinkedTracks:
    """Joins the tracks afresh in each round of training, so that a better network can undo an earlier mistake.

    A view is what one camera saw of one track. A track has two if it comes from a pair of cameras.

    Args:
        samples: The training images, whose identities are tracks.
        seen_together: The data set's.
        steps: The length of the run.
    """

    people: People  # set by `update`

    def __init__(self, samples: Sequence[Sample], seen_together: SeenTogether, steps: int) -> None:
        self.vectors: Vectors | None = None  # (track, 2 x D), from `describe`. They are all that a checkpoint needs
        self._steps_per_round = max(math.ceil(steps / _ROUNDS), _MIN_STEPS_PER_ROUND)
        number = {name: k for k, name in enumerate(identities_of(samples))}
        tracks = [number[sample.identity] for sample in samples]
        cameras, camera_of_sample = np.unique(
            [(sample.modality == "infrared", sample.camera) for sample in samples], axis=0, return_inverse=True
        )
        views, view_of_sample = np.unique(np.column_stack([tracks, camera_of_sample]), axis=0, return_inverse=True)
        self._track_of_view, self._camera_of_view = views.T
        self._modality_of_view = cameras[self._camera_of_view, 0]
        self._cameras = np.zeros((len(number), len(cameras)), bool)
        self._cameras[self._track_of_view, self._camera_of_view] = True

        rows_of_view = np.split(np.argsort(view_of_sample, kind="stable"), np.bincount(view_of_sample).cumsum()[:-1])
        self._rows_of_view = [rows[:: math.ceil(len(rows) / _CROPS_PER_VIEW)] for rows in rows_of_view]

        # The data set also names the tracks that were held out of `samples`.
        pairs = [(number[a], number[b]) for a in number for b in seen_together.get(a, ()) if b in number]
        first, second = np.array(pairs, np.intp).reshape(-1, 2).T
        self._seen_together = sparse.csr_array((np.ones(len(pairs), bool), (first, second)), (len(number),) * 2)

    def is_due(self, step: int) -> bool:
        """Whether a round starts with this `step`, counted from 0."""
        return step % self._steps_per_round == 0

    def describe(self, network: Network, pixels: Pixels, codes: Codes) -> Vectors:
        """A unit vector for each track. Its first half is from the start of the run, and its second from now.

        Going by the present alone, look-alikes who are left alone drift together until they are joined.

        Args:
            network: As it is now, in eval mode.
            pixels: The preprocessed samples.
            codes: Their modality codes.
        """
        views = np.stack([_mean_stripes(network, pixels[rows], codes[rows]) for rows in self._rows_of_view])
        now = self.without_cameras(views) / math.sqrt(2)
        at_the_start = now if self.vectors is None else self.vectors[:, : now.shape[1]]
        return np.hstack([at_the_start, now])

    def without_cameras(self, views: Vectors) -> Vectors:
        """The tracks' unit vectors from their `views`, which are centred and whitened camera by camera."""
        views = views - _means(views, self._modality_of_view)[self._modality_of_view]
        views -= _means(views, self._camera_of_view, _PRIOR_VIEWS)[self._camera_of_view]
        for camera in range(self._cameras.shape[1]):
            own = self._camera_of_view == camera
            views[own] = _whitened(views[own])
        return unit(_means(unit(views), self._track_of_view))

    def update(self, vectors: Vectors) -> None:
        """Decide who the tracks are, from the `vectors` that `describe` gave."""
        self.vectors = vectors
        self.people = join(People(np.arange(len(vectors)), vectors, self._cameras, self._seen_together))


@torch.no_grad()
def _mean_stripes(network: Network, pixels: Pixels, codes: Codes) -> Vectors:
    """The backbone's last map in horizontal stripes, averaged over these images.

    It links tracks better than the embedding does, as it is pretrained and keeps more detail. TFCNet gives no map,
    but its parts are stripes already.
    """
    device = network.mean.device
    images = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).float()
    features = network(images, torch.from_numpy(codes).to(device))
    stripes = features.parts if features.pixels is None else F.adaptive_avg_pool2d(features.pixels, (_STRIPES, None))
    if not stripes.isfinite().all():
        raise diverged("The network gives features that are not finite")
    return F.normalize(stripes, dim=2).mean(dim=0).flatten().cpu().numpy()


def _whitened(views: Vectors) -> Vectors:
    """Centred views with their strongest directions scaled down, as those are shared by many people."""
    coordinates, spreads, axes = np.linalg.svd(views, full_matrices=False)
    variances = np.square(spreads)
    return coordinates * (spreads / np.sqrt(variances + _DOMINANT_SHARE * variances.sum() + 1e-12)) @ axes


def _means(vectors: Vectors, group_of: Indices, zeros: float = 0) -> Vectors:
    """Each group's mean, as if it had so many vectors of `zeros` too."""
    counts = np.maximum(np.bincount(group_of) + zeros, 1).astype(np.float32)
    return membership(group_of) @ vectors / counts[:, None]
