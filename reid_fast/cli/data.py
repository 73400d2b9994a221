"""`reid-fast data`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from reid_fast.cli.options import Json


def data(folder: Annotated[Path, Argument(help="The data set.")], as_json: Json = False) -> None:
    """Show a data set's layout, and the images, identities and modalities of each split."""
    from reid_fast.data.dataset import Trial, identities_of
    from reid_fast.data.layouts import read_dataset
    from reid_fast.data.tracks import count_strangers

    dataset = read_dataset(folder)
    trial = dataset.protocols[0].trials[0] if dataset.protocols else Trial([], [])
    splits: dict[str, dict[str, Any]] = {
        name: {
            "images": len(samples),
            "identities": len(identities_of(samples)),
            "modalities": Counter(sample.modality for sample in samples),
        }
        for name, samples in (("train", dataset.train), ("query", trial.query), ("gallery", trial.gallery))
    }
    protocols = [protocol.name for protocol in dataset.protocols]
    found: dict[str, Any] = {"layout": dataset.layout, "splits": splits, "protocols": protocols}
    if dataset.seen_together is not None:
        found["unlinked_tracks"] = {
            "recordings": len({sample.recording for sample in dataset.train} - {None}),
            "cameras": len({sample.camera for sample in dataset.train}),
            "pairs_seen_together": count_strangers(dataset.train, dataset.seen_together) // 2,
        }
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(f"Layout: {dataset.layout}\nProtocols: {'; '.join(protocols) or 'none, as there are no test images'}")
    print(f"{'split':<8}{'images':>8}{'identities' if dataset.seen_together is None else 'tracks':>12}  modalities")
    for name, split in splits.items():
        modalities = ", ".join(f"{count} {modality}" for modality, count in split["modalities"].items())
        print(f"{name:<8}{split['images']:>8}{split['identities']:>12}  {modalities}")
    if "unlinked_tracks" in found:
        print(
            "The tracks are model-labelled, and any two that were not seen together may be one person.\n"
            "In training: recordings {recordings:,}, cameras {cameras:,}, pairs seen together "
            "{pairs_seen_together:,}".format(**found["unlinked_tracks"])
        )
