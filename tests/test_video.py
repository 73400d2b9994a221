"""Sources, outputs and `reid-fast track`. Live streams come from a server of the test's own, on loopback."""

import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reid_fast import ReidError
from tests.doubles import constant_detector, patch
from tests.helpers import environment

av = pytest.importorskip("av")

from reid_fast.onboard.video.live import newest_frames  # noqa: E402
from reid_fast.onboard.video.sources import find_source  # noqa: E402


def encode(target, frames, codec="h264", pixels="yuv420p", form="rgb24", **settings):
    with av.open(target, "w", **settings) as container:
        stream = container.add_stream(codec, rate=25, options={"g": "1"})
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixels
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, form)))
        container.mux(stream.encode())
    return target


def read(source, **settings):
    return [
        (frame.number, round(frame.time, 3), frame.pixels()) for frame in find_source(str(source), **settings).read()
    ]


@pytest.fixture
def clip(tmp_path):
    (tmp_path / "det.txt").write_text("".join(f"{k},-1,{k},5,20,40,1\n" for k in range(1, 9) if k != 4))
    return encode(str(tmp_path / "a:clip.mp4"), [patch((9 * k, 99, 0), (60, 80)) for k in range(8)])


@pytest.fixture
def stream():
    """MPEG-TS over TCP. Each connection gets 40 frames, and is then cut."""
    data = encode(io.BytesIO(), [patch((5 * k, 0, 0), (64, 64)) for k in range(40)], format="mpegts").getvalue()

    def serve():
        with suppress(OSError):
            while True:
                with server.accept()[0] as connection, suppress(ConnectionError):
                    for start in range(0, len(data), len(data) // 40):
                        connection.sendall(data[start : start + len(data) // 40])
                        time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        server.shutdown(socket.SHUT_RDWR)


def test_16_bit_video_keeps_its_counts(tmp_path):
    counts = list(np.random.default_rng(0).integers(7000, 9000, (3, 30, 40), dtype=np.uint16))
    frames = read(encode(str(tmp_path / "raw.mkv"), counts, "ffv1", "gray16le", "gray16le"))
    assert [frame[:2] for frame in frames] == [(1, 0), (2, 0.04), (3, 0.08)]
    np.testing.assert_array_equal([frame[2] for frame in frames], counts)


def test_a_damaged_frame_is_skipped_and_keeps_its_number(clip, caplog):
    with av.open(clip) as container:
        place = [packet.pos for packet in container.demux()][4]
    with Path(clip).open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 8)
    frames = read(f"file://{clip}")
    assert (len(frames), frames[-1][:2], "damaged" in caplog.text) == (7, (8, 0.28), True)


def test_a_tag_that_is_not_utf_8_is_no_obstacle(clip):
    data = Path(clip).read_bytes()
    assert b"VideoHandler" in data
    Path(clip).write_bytes(data.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(read(clip)) == 8


def test_a_folder_is_read_in_the_order_of_its_numbers(tmp_path):
    for k in (10, 9, 100):
        Image.fromarray(np.full((4, 4), k, np.uint8)).save(tmp_path / f"{'Ff'[k % 2]}rame{k}.PNG")
    assert [(time, pixels[0, 0]) for _, time, pixels in read(tmp_path, fps=2)] == [(0, 9), (0.5, 10), (1, 100)]


def test_a_slow_reader_gets_the_newest_frames_across_a_lost_connection(stream, caplog):
    numbers = []
    with closing(newest_frames(find_source(stream), threading.Event())) as frames:
        while not numbers or numbers[-1] < 60:
            numbers.append(next(frames).number)
            time.sleep(0.2)
    assert (numbers, len(numbers) < 30) == (sorted(set(numbers)), True)
    assert "was lost after frame 40. Reconnecting." in caplog.text


def test_a_source_that_never_answers_is_an_error_without_its_password():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        source = find_source(f"rtsp://pilot:secret@127.0.0.1:{reserved.getsockname()[1]}/cam?key=secret")
        with pytest.raises(ReidError, match="Connection refused") as failure:
            next(newest_frames(source, threading.Event()))
    assert "secret" not in str(failure.value)


@pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")
@pytest.mark.parametrize(("form", "shape", "dtype"), [("NV12", (30, 50, 3), "u1"), ("GRAY16_LE", (30, 50), "u2")])
def test_a_gstreamer_pipeline(form, shape, dtype):
    frames = read(f"videotestsrc num-buffers=3 ! video/x-raw, format={form}, width=50, height=30 ! appsink drop=1")
    assert [(pixels.shape, pixels.dtype) for _, _, pixels in frames] == [(shape, dtype)] * 3
    with pytest.raises(ReidError, match="pipeline failed"):
        read("nosuchelement ! queue")


def test_track_writes_all_three_outputs(cli, bundles, clip, tmp_path):
    outputs = "--mot", "out.txt", "--video", "out.mp4"
    result = cli("track", bundles["fp32"], clip, "--modality", "visible", "--detections", "det.txt", *outputs)
    assert result.ok, result.err
    lines = [json.loads(line) for line in result.out.splitlines()]
    track = {"id": 1, "box": [5, 5, 25, 45], "name": None, "nearest": None, "score": None}
    assert lines[3:5] == [{"frame": 4, "time": 0.12, "tracks": []}, {"frame": 5, "time": 0.16, "tracks": [track]}]
    assert (tmp_path / "out.txt").read_text().splitlines()[3] == "5,1,5.00,5.00,20.00,40.00,1,-1,-1,-1"
    assert [frame[:2] for frame in read("out.mp4")] == [frame[:2] for frame in read(clip)]
    assert all(word in result.err for word in ("p99", "decoding", "camera motion", "video output"))


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("a:clip.mp4", ["--detections", "det.txt"], "Set --modality"),
        ("a:clip.mp4", [], "either --detections or --detector"),
        ("a:clip.mp4", ["--detections", "det.txt", "--video", "a:clip.mp4"], "named twice"),
        ("a:clip.mp4", ["--detections", "det.txt", "--video", "out.gif"], ".mp4 or .mkv"),
        ("a:clip.mp4", ["--detections", "det.txt", "--gallery", "none.db"], "There is no gallery"),
        ("out.txt", ["--detections", "det.txt"], "named twice"),
        ("broken.mp4", ["--detections", "det.txt"], "cannot be read as video"),
        ("nothing.mp4", ["--detections", "det.txt"], "There is no file, folder or camera"),
    ],
)
def test_a_mistake_leaves_earlier_output_alone(cli, bundles, clip, tmp_path, source, options, cause):
    for name in ("out.txt", "broken.mp4"):
        (tmp_path / name).write_text("earlier")
    assert cause in cli("track", bundles["fp32"], source, "--mot", "out.txt", *options).err
    assert (tmp_path / "out.txt").read_text() == "earlier"


def test_sigterm_closes_the_outputs_of_a_live_stream(bundles, stream, tmp_path):
    detector = constant_detector(tmp_path / "d.onnx", [np.tile([10, 10, 30, 50, 0.9, 0], (9, 1))])
    options = "--black-hot", "--detector", detector, "--mot", tmp_path / "out.txt", "--video", tmp_path / "out.mp4"
    command = [sys.executable, "-m", "reid_fast", "track", bundles["fp32"], stream, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as process:
        lines = [process.stdout.readline() for _ in range(3)]
        process.send_signal(signal.SIGTERM)
        lines += process.stdout.readlines()
    assert (process.returncode, json.loads(lines[-1])["unix_time"]) == (0, pytest.approx(time.time(), abs=60))
    assert len(read(tmp_path / "out.mp4")) == len((tmp_path / "out.txt").read_text().splitlines()) == len(lines)
