"""Assemble the thermal detector's data set as COCO JSON, from HIT-UAV and from M3SVD's model-labelled clips.

python scripts/thermal_set.py HIT-UAV/normal_json M3SVD/Video/test/infrared OUT
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
import typer
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert, box_iou, nms
from transformers import AutoModelForObjectDetection

# HIT-UAV's own splits mix near-identical frames, so it is divided by date and by flight.
TEST = {"20210114", "20210116", "0111_1716", "0113_1714", "0117_1605", "0117_1620", "1230_1202"}
VALIDATION = {"20210118", "20210115 0_70", "0112_1707", "0118_1913"}
HIT_UAV_PERSON, HIT_UAV_IGNORED = 0, 4

TEACHER, TEACHER_PERSON = "facebook/detr-resnet-50", 1
LABEL_STEP, FLOW_STEP = 30, 5  # the teacher sees every 30th frame, and optical flow follows its boxes in between
SURE, LIKELY, POSSIBLE = 0.9, 0.6, 0.25  # the teacher's scores
SAME_PERSON_IOU, LINK_IOU = 0.5, 0.3  # within a frame, and from one labelled frame to the next
LEAST_HEIGHT = 20  # in pixels; the teacher's smaller boxes are loose, and often lamps
FLOW_REDUCTION = 2

Example = tuple[str, Path, Tensor, Tensor]  # a folder of the set, a picture, its people and its ignored regions


def split_of(*names: str) -> str:
    return "test" if TEST & set(names) else "val" if VALIDATION & set(names) else "train"


def hit_uav_examples(source: Path, out: Path) -> Iterator[Example]:
    for part in ("train", "val", "test"):
        labels = json.loads((source / "annotations" / f"{part}.json").read_text())
        boxes = defaultdict(list)
        for annotation in labels["annotation"]:
            boxes[annotation["image_id"], annotation["category_id"]].append(annotation["bbox"])
        for image in labels["images"]:
            date, light_and_altitude = image["date_captured"], "_".join(image["filename"].split("_")[:2])
            folder = f"hit_uav/{split_of(date, f'{date} {light_and_altitude}')}"
            (out / folder).mkdir(parents=True, exist_ok=True)
            path = Path(shutil.copy(source / part / image["filename"], out / folder))
            people, ignored = (
                box_convert(torch.tensor(boxes[image["id"], kind]).reshape(-1, 4), "xywh", "xyxy")
                for kind in (HIT_UAV_PERSON, HIT_UAV_IGNORED)
            )
            yield folder, path, people, ignored


@cache
def teacher() -> Any:
    """In bf16, but for the heads, whose boxes would be rounded to several pixels."""
    model = AutoModelForObjectDetection.from_pretrained(TEACHER).eval()
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    for head in (model.class_labels_classifier, model.bbox_predictor):
        head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return model


@torch.inference_mode()
def ask_teacher(frame: np.ndarray) -> np.ndarray:
    """Rows of corners and a score. It knows visible pictures, and finds twice as many people if they are dark."""
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    values = (1 - torch.from_numpy(frame)[..., None] / 255 - mean) / deviation
    outputs = teacher()(pixel_values=values[None].permute(0, 3, 1, 2).bfloat16())
    boxes = box_convert(outputs.pred_boxes[0] * torch.tensor(frame.shape[1::-1] * 2), "cxcywh", "xyxy")
    return torch.column_stack([boxes, outputs.logits[0].softmax(-1)[:, TEACHER_PERSON]]).numpy()


def optical_flows(frames: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """For each labelled frame, the flows that lead from it to the next."""
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    dis.setFinestScale(1)
    small = [cv2.resize(frame, None, fx=1 / FLOW_REDUCTION, fy=1 / FLOW_REDUCTION) for frame in frames]
    flows, count = [dis.calc(first, second, None) for first, second in pairwise(small)], LABEL_STEP // FLOW_STEP
    return [flows[start : start + count] for start in range(0, len(frames), count)]


def carried(boxes: Tensor, flows: Sequence[np.ndarray], direction: int) -> Tensor:
    """The boxes, moved as their middle parts move: forwards in time if `direction` is 1, and backwards if it is -1."""
    moved = boxes.numpy().copy()
    for flow in flows[::-1] if direction < 0 else flows:
        for box in moved:
            margin = np.tile(box[2:] - box[:2], 2) * (0.25, 0.25, -0.25, -0.25)
            left, top, right, bottom = ((box + margin) / FLOW_REDUCTION).clip(0).astype(int)
            if (middle := flow[top : bottom + 1, left : right + 1]).size:
                box += direction * FLOW_REDUCTION * np.tile(np.median(middle, axis=(0, 1)), 2)
    return torch.from_numpy(moved)


def steady_labels(answers: Tensor, flows: Sequence[Sequence[np.ndarray]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each frame's people and ignored regions, by linking its boxes to those of the frames before and after it.

    A person is a sure box that one neighbouring frame confirms, or a likely box that both do. Other boxes are ignored,
    as are the places where a neighbouring frame has someone whom this one lacks.
    """
    found = [rows[rows[:, 4] >= POSSIBLE] for rows in answers]
    found = [rows[nms(rows[:, :4], rows[:, 4], SAME_PERSON_IOU)] for rows in found]
    sure = [rows[rows[:, 4] >= SURE, :4] for rows in found]
    for index, rows in enumerate(found):
        boxes, scores = rows[:, :4], rows[:, 4]
        neighbours = [carried(sure[index - 1], flows[index - 1], 1)] if index else []
        neighbours += [carried(sure[index + 1], flows[index], -1)] if index + 1 < len(found) else []
        links = sum((box_iou(boxes, others) >= LINK_IOU).any(dim=1).int() for others in neighbours)
        is_person = ((scores >= SURE) & (links >= 1)) | ((scores >= LIKELY) & (links == 2))
        is_person &= boxes[:, 3] - boxes[:, 1] >= LEAST_HEIGHT
        nearby = torch.cat(neighbours)
        is_missed = ~(box_iou(nearby, boxes) >= LINK_IOU).any(dim=1)
        yield boxes[is_person], torch.cat([boxes[~is_person], nearby[is_missed]])


def m3svd_examples(source: Path, out: Path) -> Iterator[Example]:
    for clip in sorted(source.glob("*.mp4")):
        with av.open(str(clip)) as video:
            frames = [frame.to_ndarray(format="gray") for frame in islice(video.decode(video=0), 0, None, FLOW_STEP)]
        labelled = frames[:: LABEL_STEP // FLOW_STEP]
        answers = out / "teacher" / f"{clip.stem}.npy"  # kept, as they take most of the time
        if not answers.exists():
            answers.parent.mkdir(parents=True, exist_ok=True)
            np.save(answers, np.stack([ask_teacher(frame) for frame in labelled]))
        folder = f"m3svd/{split_of(clip.stem)}"
        (out / folder).mkdir(parents=True, exist_ok=True)
        flows = optical_flows(frames)
        for index, labels in enumerate(steady_labels(torch.from_numpy(np.load(answers)), flows)):
            flows_by_direction = {0: []}
            if split_of(clip.stem) == "train" and 0 < index < len(labelled) - 1:  # its neighbours show other poses
                flows_by_direction |= {-1: flows[index - 1][-1:], 1: flows[index][:1]}
            for direction, flow in flows_by_direction.items():
                number = index * LABEL_STEP + direction * FLOW_STEP
                path = out / folder / f"{clip.stem}_{number:04}.png"
                cv2.imwrite(str(path), frames[number // FLOW_STEP])
                people, ignored = (carried(boxes, flow, direction) for boxes in labels)
                yield folder, path, people, ignored


def main(hit_uav: Path, m3svd: Path, out: Path) -> None:
    sets: dict[str, dict[str, list[Any]]] = defaultdict(
        lambda: {"categories": [{"id": 1, "name": "person"}], "images": [], "annotations": []}
    )
    for folder, path, people, ignored in (*hit_uav_examples(hit_uav, out), *m3svd_examples(m3svd, out)):
        images, annotations = sets[folder]["images"], sets[folder]["annotations"]
        with Image.open(path) as picture:
            width, height = picture.size
        images.append({"id": len(images) + 1, "file_name": path.name, "width": width, "height": height})
        for is_crowd, boxes in enumerate((people, ignored)):
            for box in box_convert(boxes, "xyxy", "xywh").tolist():
                ids = {"id": len(annotations) + 1, "image_id": len(images), "category_id": 1}
                annotations.append(ids | {"bbox": [round(value, 1) for value in box], "iscrowd": is_crowd})
    for folder, coco in sets.items():
        (out / folder / "labels.json").write_text(json.dumps(coco))
        count = sum(not annotation["iscrowd"] for annotation in coco["annotations"])
        print(f"{folder}: {len(coco['images']):,} frames, {count:,} people")


if __name__ == "__main__":
    typer.run(main)
