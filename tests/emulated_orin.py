"""Make an aarch64 Python run here as if on a Jetson Orin, through qemu. `make test-arm` calls this.

    python tests/emulated_orin.py ENVIRONMENT

ENVIRONMENT holds conda-forge's aarch64 Python and C library. Its bin/ gains a program to use in place of `python` for
each power mode below, such as `python-cores-off`. qemu looks for every file in a made-up root first, and the files
there describe the processor.
"""

import shlex
import shutil
import sys
from pathlib import Path

CORES, CORES_A_CLUSTER = 8, 4
ONLINE_CORES = {"all-cores": range(8), "cores-off": range(4), "cores-off-with-a-gap": [0, 2, 3]}

# A Cortex-A78AE, as Linux lists it, with the features that qemu's Neoverse N1 has too.
CPUINFO = """processor\t: {core}
model name\t: ARMv8 Processor rev 1 (v8l)
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd42
CPU revision\t: 1

"""


def core_list(cores):
    """As Linux writes one, such as 0,2-3."""
    starts = [core for core in cores if core - 1 not in cores]
    ends = [core for core in cores if core + 1 not in cores]
    return ",".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))


def processor_files(online):
    """A core that is off leaves /proc/cpuinfo and loses its topology, but stays `present` and keeps its cpufreq."""
    every_core = core_list(range(CORES))
    files = {"kernel_max": 255, "possible": every_core, "present": every_core, "online": core_list(online)}
    for core in range(CORES):
        files[f"cpu{core}/cpufreq/cpuinfo_min_freq"] = 115_200
        files[f"cpu{core}/cpufreq/cpuinfo_max_freq"] = 1_984_000
    for core in online:
        cluster = core // CORES_A_CLUSTER
        siblings = [other for other in online if other // CORES_A_CLUSTER == cluster]
        files[f"cpu{core}/topology/physical_package_id"] = cluster
        files[f"cpu{core}/topology/core_siblings_list"] = core_list(siblings)
        files[f"cpu{core}/topology/thread_siblings_list"] = core
    files = {f"sys/devices/system/cpu/{name}": f"{value}\n" for name, value in files.items()}
    return files | {"proc/cpuinfo": "".join(CPUINFO.format(core=core) for core in online)}


def write_root(root, environment, online):
    shutil.rmtree(root, ignore_errors=True)
    for name, text in processor_files(online).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    c_library = environment / "aarch64-conda-linux-gnu" / "sysroot" / "lib64"
    (root / "usr").mkdir()
    for name, target in (("lib", c_library), ("lib64", c_library), ("usr/lib64", environment / "lib")):
        (root / name).symlink_to(target)


def write_launcher(launcher, root):
    """`-0` makes the launcher Python's `sys.executable`, so that child processes go through qemu too."""
    root, python = (shlex.quote(str(path)) for path in (root, launcher.with_name("python3")))
    launcher.write_text(
        f'#!/bin/sh\nulimit -c 0\nexec qemu-aarch64-static -cpu neoverse-n1 -L {root} -0 "$0" {python} "$@"\n'
    )
    launcher.chmod(0o755)


if __name__ == "__main__":
    environment = Path(sys.argv[1]).resolve()
    for mode, online in ONLINE_CORES.items():
        write_root(environment / mode, environment, online)
        write_launcher(environment / "bin" / f"python-{mode}", environment / mode)
