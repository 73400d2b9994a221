"""Run `reid-fast track` with these arguments, and print as JSON what each frame took of the stand-in GPU."""

import json
import sys

import driver

from reid_fast.cli import main
from reid_fast.onboard.video.pipeline import FrameLoop

track = FrameLoop.track


def counting(*arguments):
    driver.launched.clear()
    before = driver.counter("bytes_uploaded")
    tracks = track(*arguments)
    uploaded = driver.counter("bytes_uploaded") - before
    used = {"kernels": sorted(set(driver.launched)), "bytes": uploaded, "allocations": driver.counter("live")}
    print(f"GPU: {json.dumps(used)}", file=sys.stderr)
    return tracks


FrameLoop.track = counting
sys.argv.insert(1, "track")
main()
