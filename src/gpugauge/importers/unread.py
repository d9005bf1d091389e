"""Files that users bring and that gpugauge does not read, each with what to do in its place."""

import re
from pathlib import PurePath
from typing import NamedTuple

from gpugauge.importers.xctrace import HOW_TO_EXPORT


class _Unread(NamedTuple):
    what: str
    advice: str
    content: bytes | None = None  # a pattern for the file's first bytes, which no file that is read fits
    name: str | None = None  # a pattern for the end of its path, which counts only if no importer knows it


_ROCPROFV3 = "rocprofv3 --kernel-trace --hip-runtime-trace -- PROGRAM"
_ROCPROF_COMPUTE = _Unread(
    "from rocprof-compute, which replays a program to count events and keeps no timeline",
    f"Read it with `rocprof-compute analyze -p FOLDER`. For a timeline, open what this writes: {_ROCPROFV3}",
    rb"\A\W*workload_name\W|\A(?![^\n]*Queue_ID)[^\n]*LDS_Per_Workgroup[^\n]*\b(SQ|TCC|TCP|GRBM)_",
)
_ROCPROF_COMPUTE_FILES = re.compile(r"pmc_(perf(_\d+)?|kernel_top|dispatch_info)\.csv")
_UNREAD = [
    _ROCPROF_COMPUTE,
    _Unread(
        "an Nsight Compute report, which holds counters and no timeline",
        "Read it with `ncu --import FILE`. For the same counters and their causes, call gpugauge.explain on "
        "the kernel; for a timeline: gpugauge run -- PROGRAM",
        rb"\ANVR\0",
        r"\.ncu-repz?",
    ),
    _Unread(
        "a Perfetto trace",
        "View it at https://ui.perfetto.dev. If rocprofv3 wrote it, open that run's .db file, or record with "
        "--output-format csv. If gpugauge did, open the capture, or export that to .json.",
        name=r"\.(pftrace|perfetto-trace)",
    ),
    _Unread(
        "a profile from Triton's Proton, which holds totals and no timeline",
        "Read it with `proton-viewer -m time/ns FILE`, or record the program with: gpugauge run -- PROGRAM",
        rb'\A\W*\[\s*\{\s*"(children"\s*:\s*\[.*"frame|frame)"\s*:\s*\{',
        r"\.hatchet(_msgpack)?",
    ),
    _Unread(
        "the JSON or the database of rocprof 1",
        "Open the results.csv beside it, which `rocprof --timestamp on PROGRAM` writes.",
        rb'"traceEvents".*"(BeginNs|DurationNs|CPU HIP API|CPU HSA API)"|\ASQLite.*CREATE TABLE KERN\b',
    ),
    _Unread(
        "a MangoHud log, which holds samples and no frame's own times",
        "On Linux, record a Vulkan or OpenGL program with: gpugauge run -- PROGRAM",
        rb"(?m)^\W*(os\Wcpu\Wgpu\Wram\Wkernel|fps\Wframetime\Wcpu_load|0\.1% Min FPS\W1% Min FPS)",
    ),
    _Unread("part of a recording by Apple's Instruments", HOW_TO_EXPORT, name=r"\.trace/.+"),
    _Unread(
        "Nsight Systems' own format",
        "Export it with `nsys export --type sqlite` and open that.",
        name=r"\.(nsys-rep|qdrep|qdstrm)",
    ),
    _Unread("a Git LFS pointer, and not the file itself", "Run: git lfs pull", rb"\Aversion https://git-lfs"),
    _Unread("a tar archive", "Unpack it with `tar -xf` and open the folder.", rb"\A.{257}ustar"),
    _Unread(
        "an archive inside an archive",
        "Unpack the outer one and open what it holds.",
        rb"\A(\x1f\x8b|PK\x03\x04|PK\x05\x06)",
    ),
    *(
        _Unread(
            f"packed with {packer}, and gpugauge unpacks only gzip and zip",
            "Unpack it first.",
            rb"\A" + magic,
        )
        for packer, magic in {
            "xz": b"\xfd7zXZ",
            "bzip2": b"BZh",
            "zstd": rb"\(\xb5/\xfd",
            "7z": b"7z\xbc\xaf",
        }.items()
    ),
]
_LOOKED_AT_BYTES = 4096


def has_unread_content(head: bytes) -> bool:
    """Whether no importer is to be asked, since one might mistake the file for its own."""
    return any(_fits(entry, head) for entry in _UNREAD)


def is_of_rocprof_compute(place: PurePath) -> bool:
    """Its folder then holds several CSV files that look like kernel traces, one for each replay."""
    return bool(_ROCPROF_COMPUTE_FILES.fullmatch(place.name))


def explanation(place: PurePath, head: bytes, beside_rocprof_compute: bool = False) -> str | None:
    """What the file is and what to do, as the rest of a sentence that begins with its name."""
    named = [each for each in _UNREAD if each.name and re.search(f"(?i){each.name}$", place.as_posix())]
    found = [
        *[_ROCPROF_COMPUTE] * beside_rocprof_compute,
        *(each for each in _UNREAD if _fits(each, head)),
        *named,
    ]
    return f"is {found[0].what}. {found[0].advice}" if found else None


def _fits(entry: _Unread, head: bytes) -> bool:
    return entry.content is not None and bool(re.search(entry.content, head[:_LOOKED_AT_BYTES], re.DOTALL))
