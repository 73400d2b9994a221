"""Reading video. Streams come from servers of the tests' own, on loopback."""

import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reid_fast
from reid_fast import ReidError
from reid_fast.core.urls import public_name

av = pytest.importorskip("av")

from reid_fast.onboard.video.frames import FrameClock  # noqa: E402
from reid_fast.onboard.video.sources import find_source  # noqa: E402
from tests.videos import encode, live_stream, needs_gstreamer, read, shades  # noqa: E402


@pytest.fixture
def clip(tmp_path):
    return encode(str(tmp_path / "a:clip.mp4"), shades(8))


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


def test_a_slow_reader_gets_the_newest_frames_across_a_lost_connection(caplog):
    times = {}
    with live_stream() as stream, reid_fast.read_video(stream) as frames:
        while max(times, default=0) < 60:
            frame = next(frames)
            times[frame.number] = frame.time
            time.sleep(0.2)
    assert (list(times), len(times) < 30) == (sorted(times), True)
    assert "was lost after frame 40. Reconnecting." in caplog.text
    for number, seconds in times.items():  # the stream's own times, and then the half second or more without it
        lost = seconds - (number - 1) / 25
        assert lost == pytest.approx(0) if number <= 40 else lost > 0.4


@pytest.mark.parametrize("suffix", ["avi", "asf", "mp4", "ts", "h264"])
def test_b_frames_do_not_disturb_the_times(tmp_path, suffix):
    path = encode(
        str(tmp_path / f"clip.{suffix}"), shades(20), rate=10, options={"x264-params": "b-adapt=0:scenecut=0"}
    )
    with av.open(path) as container:
        assert sum(frame.pict_type == av.video.frame.PictureType.B for frame in container.decode()) > 10
    assert [frame[:2] for frame in read(path)] == [(k + 1, k / 10) for k in range(20)]


def test_the_clock_follows_timestamps_and_bridges_their_faults():
    timestamps = [7.0, 7.5, None, 9.0, 0.0, 0.25, 0.25]
    own, forced = FrameClock(10, None), FrameClock(10, 2)
    assert [own.time_of(*frame) for frame in enumerate(timestamps, 1)] == pytest.approx(
        [0, 0.5, 0.6, 2, 2.1, 2.35, 2.45]
    )
    assert [forced.time_of(number, 0) for number in (1, 2, 5)] == [0, 0.5, 2]


def test_a_live_clock_falls_back_on_arrival(monkeypatch):
    arrivals, clock = iter([100, 100, 100.5, 101, 102]), FrameClock(10, 2, live=True)
    with monkeypatch.context() as patched:
        patched.setattr("reid_fast.onboard.video.frames.time", SimpleNamespace(monotonic=lambda: next(arrivals)))
        times = [clock.time_of(*frame) for frame in enumerate([7, 7.25, None, 3600, 3600.25], 1)]
    assert times == [0, 0.25, 0.75, 1.25, 1.5]


def frames_named(folder, *stems):
    folder.mkdir(parents=True)
    for stem in stems:
        Image.new("L", (4, 4)).save(folder / f"{stem}.png")
    return str(folder)


@pytest.mark.parametrize(
    ("stems", "labels"),
    [(["000060", "000062"], [60, 62]), (["c2_9_v1", "c2_10_v1"], [9, 10]), (["a1", "b"], None), (["a1", "b1"], None)],
)
def test_a_folders_frames_are_labelled_by_their_names(tmp_path, stems, labels):
    assert find_source(frames_named(tmp_path / "frames", *stems)).frame_labels == labels


@pytest.mark.parametrize("given_folder", ["", "pictures"])
def test_a_sequence_has_the_rate_in_its_seqinfo(tmp_path, given_folder):
    frames_named(tmp_path / "pictures", 1, 2, 3)
    (tmp_path / "seqinfo.ini").write_bytes(b"\xef\xbb\xbf[Sequence]\r\nimDir = pictures\r\nframeRate=7\r\n")
    assert [frame[1] for frame in read(tmp_path / given_folder)] == [0, 0.143, 0.286]
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nimDir=pictures\nframeRate=0\n")
    assert [frame[1] for frame in read(tmp_path / given_folder, fps=2)] == [0, 0.5, 1]
    with pytest.raises(ReidError, match="frameRate '0'"):
        read(tmp_path / given_folder)


@pytest.fixture
def site(tmp_path):
    """Serves the files in `tmp_path` as /<manner>/<name>. Only the manner `sized` states a length."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            manner, name = self.path.strip("/").replace("get?id=", "").split("/")
            data = (tmp_path / name).read_bytes()
            self.send_response(200)
            if manner == "sized":
                self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            step = len(data) // 25 if manner == "paced" else len(data)
            with suppress(ConnectionError):
                for start in range(0, len(data), step):
                    self.wfile.write(data[start : start + step])
                    time.sleep(0.08 if manner == "paced" else 0)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def worked_on(source, most=100):
    """What a slow reader gets."""
    found = []
    with reid_fast.read_video(source) as frames:
        for frame in islice(frames, most):
            found.append((frame.number, round(frame.time, 3), frame.live))
            time.sleep(0.005)
    return found


RECORDED = [(k + 1, k / 25, False) for k in range(12)]


@pytest.mark.parametrize("manner", ["sized", "unsized"])
@pytest.mark.parametrize(("container", "codec"), [("mpegts", "h264"), ("webm", "libvpx"), ("flv", "h264")])
def test_a_recording_on_a_web_server_is_read_once_and_whole(site, tmp_path, manner, container, codec):
    encode(str(tmp_path / "3"), shades(12), codec, format=container)
    assert worked_on(f"{site}/{manner}/get?id=3") == RECORDED


def test_a_playlist_is_live_until_it_is_complete(site, tmp_path):
    encode(str(tmp_path / "part.ts"), shades(12))
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:0.48,\npart.ts\n"
    (tmp_path / "list.m3u8").write_text(playlist + "#EXT-X-ENDLIST\n")
    assert worked_on(f"{site}/sized/list.m3u8") == RECORDED
    assert tmp_path / "part.ts" in find_source(str(tmp_path / "list.m3u8")).files
    encode(str(tmp_path / "part.ts"), shades(50))
    (tmp_path / "list.m3u8").write_text(playlist)
    assert worked_on(f"{site}/sized/list.m3u8", 1)[0][2] is True


def test_a_paced_stream_is_live_whatever_its_suffix_and_is_not_replayed(site, tmp_path):
    encode(str(tmp_path / "camera.mp4"), shades(50), format="mpegts")
    found = worked_on(f"{site}/paced/camera.mp4", 51)
    assert (found[-1][0], all(live for _, _, live in found)) == (50, True)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize(
    "source",
    [
        "rtsp://pilot:se@cret@{}/cam?key=secret",
        "http://{}/user=pilot&password=a@secret",
        "rtsp://{}?password=a@secret",
        pytest.param("rtspsrc location=rtsp://pilot:secret@{}/cam ! decodebin", marks=needs_gstreamer("rtspsrc")),
        pytest.param("filesrc location=http://{}/?pw=a@secret ! queue", marks=needs_gstreamer()),
        pytest.param("videotestsrc pattern=http://pilot:secret@{}/ ! queue", marks=needs_gstreamer("videotestsrc")),
    ],
)
def test_a_source_that_never_answers_is_an_error_without_its_password(closed_port, capfd, source):
    with pytest.raises(ReidError, match=r"Connection refused|pipeline failed") as failure:
        worked_on(source.format(closed_port))
    assert "cret" not in str(failure.value) + str(capfd.readouterr())


@given(st.lists(st.sampled_from(["secret", *"@/?#:[]1"]), max_size=6).map("".join))
def test_no_part_of_a_password_is_in_a_urls_public_name(password):
    for url in (f"rtsp://pilot:{password}@host/a", f"rtsp://host/a/{password}", f"rtsp://host:80?key={password}"):
        assert public_name(url) in ("rtsp://host", "rtsp://***")


@needs_gstreamer("videotestsrc")
@pytest.mark.parametrize(
    ("layout", "red", "dtype"), [("NV12", (255, 0, 0), "u1"), ("GRAY8", 81, "u1"), ("GRAY16_LE", 81 * 256, "u2")]
)
def test_a_gstreamer_pipeline(layout, red, dtype):
    caps = f"video/x-raw, format={layout}, width=51, height=30, framerate=4/1"
    frames = read(f"videotestsrc pattern=red num-buffers=3 ! {caps} ! appsink drop=1")
    assert [frame[:2] for frame in frames] == [(1, 0), (2, 0.25), (3, 0.5)]
    expected = np.full((30, 51, *np.shape(red)), red, dtype)
    np.testing.assert_allclose(frames[0][2], expected, atol=np.iinfo(dtype).max / 40, strict=True)
    with pytest.raises(ReidError, match='no element "nosuchelement"'):
        read("nosuchelement ! queue")


@pytest.mark.parametrize(
    "pipeline",
    [
        pytest.param("filesrc location={}/a.mkv ! matroskademux ! jpegdec", marks=needs_gstreamer("jpegdec")),
        pytest.param("uridecodebin uri=file://{}/a.mkv", marks=needs_gstreamer("jpegdec", "uridecodebin")),
        pytest.param("urisourcebin uri=file://{}/a.mkv ! decodebin", marks=needs_gstreamer("jpegdec", "urisourcebin")),
        pytest.param(
            "souphttpsrc location={1}/sized/a.mkv ! decodebin", marks=needs_gstreamer("jpegdec", "souphttpsrc")
        ),
    ],
)
def test_a_gstreamer_recording_keeps_its_uneven_times(site, tmp_path, pipeline):
    encode(str(tmp_path / "a.mkv"), shades(3), "mjpeg", "yuvj420p", ticks=[0, 1, 10])
    assert worked_on(pipeline.format(tmp_path, site)) == [(1, 0, False), (2, 0.04, False), (3, 0.4, False)]


@needs_gstreamer("videotestsrc", "multifilesrc", "pngdec")
def test_gstreamer_says_what_is_live(tmp_path):
    folder = frames_named(tmp_path / "frames", "00", "01")
    files = f"multifilesrc location={folder}/%02d.png caps=image/png,framerate=5/1 ! pngdec"
    assert (worked_on(files), len(find_source(files).files)) == ([(1, 0, False), (2, 0.2, False)], 2)
    assert worked_on("videotestsrc is-live=true ! queue", 1)[0][2] is True
