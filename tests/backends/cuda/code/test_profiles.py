"""Code that NVIDIA's assembler makes for several generations of GPU, read back."""

import linecache
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpugauge.backends.cuda.code.cubin import Cubin
from gpugauge.backends.cuda.code.profiles import Function, Tally, kernel_profile
from gpugauge.backends.cuda.code.sources import language_of, source_lines
from gpugauge.backends.cuda.counters.native import PC_DATA
from gpugauge.model.instructions import Op

ASSEMBLERS = sorted((Path(__file__).resolve().parents[4] / ".cache" / "cupti").glob("12.9*/**/ptxas"))
pytestmark = pytest.mark.skipif(not ASSEMBLERS, reason="needs the wheels that scripts/fetch-cupti.sh brings")

# Each turn uses what the turn before has loaded, on line 14. The first uses the load of line 11.
PTX = """
.version 8.7
.target sm_75
.address_size 64
.visible .entry dot(.param .u64 data, .param .u32 turns) {
    .reg .u64 at; .reg .u32 left; .reg .f32 a, b, sum; .reg .f64 wide; .reg .pred more;
    .loc 1 10 0
    ld.param.u64 at, [data];
    ld.param.u32 left, [turns];
    mov.f32 sum, 0f00000000;
    .loc 1 11 0
    ld.volatile.global.v2.f32 {a, b}, [at];
again:
    .pragma "nounroll";
    .loc 1 13 0
    fma.rn.f32 sum, a, b, sum;
    .loc 1 14 0
    ld.volatile.global.v2.f32 {a, b}, [at + 8];
    .loc 1 12 0
    sub.u32 left, left, 1;
    setp.ne.u32 more, left, 0;
    @more bra again;
    .loc 1 16 0
    bar.sync 0;
    .loc 1 17 0
    cvt.f64.f32 wide, sum;
    mul.f64 wide, wide, wide;
    .loc 1 18 0
    LIBRARY_LINE
    red.global.add.f64 [at], wide;
    .loc 1 19 0
    ret;
}
.file 1 "OWN"
.file 2 "LIBRARY"
.section .debug_str { callee: .b8 102, 0 }
"""
STALLED = "smsp__pcsamp_warps_issue_stalled_"
REASONS = ["smsp__pcsamp_sample_count"] + [
    STALLED + name
    for name in (
        "selected",
        "long_scoreboard",
        "long_scoreboard_not_issued",
        "barrier",
        "drain",
        "not_selected",
        "lg_throttle",
    )
]
INLINED = ".loc 2 84 0, function_name callee, inlined_at 1 18 0"


def assembled(folder, own, library="/usr/local/cuda/include/atomic.hpp", line=INLINED, chip=90, lines=True):
    ptx = PTX.replace("OWN", str(own)).replace("LIBRARY_LINE", line).replace("LIBRARY", library)
    (folder / "dot.ptx").write_text(ptx if lines else re.sub(r"\.(loc|file|section) .*", "", ptx))
    options = [f"-arch=sm_{chip}", *["-lineinfo"] * lines, "-o", folder / "dot.cubin"]
    subprocess.run([ASSEMBLERS[0], *options, folder / "dot.ptx"], check=True)
    return Cubin((folder / "dot.cubin").read_bytes())


def tally(*samples):
    """Each is an instruction, a reason and a count."""
    made, name = Tally(REASONS), np.frombuffer(b"dot\0", np.uint8)
    records = np.zeros(len(samples), PC_DATA)
    records["functionName"], records["pcOffset"] = name.ctypes.data, [16 * at for at, _, _ in samples]
    columns = np.array([REASONS.index(STALLED + reason) for _, reason, _ in samples])
    made.add(records, np.arange(len(samples)), columns, np.array([count for _, _, count in samples], float))
    return made


def profile_of(cubin, *samples):
    return kernel_profile(Function(0, "dot"), cubin, tally(*samples), Tally([]))


@pytest.mark.parametrize("chip", [75, 80, 89, 90, 100, 120])
def test_instructions_have_their_kinds_and_lines_and_waits_go_to_what_they_wait_for(tmp_path, chip):
    cubin = assembled(tmp_path, __file__, chip=chip)
    bare = profile_of(cubin, (0, "selected", 1))
    lines = np.array([line for _, line in bare.lines] + [0])[bare.line_of]
    assert (cubin.architecture, bare.lines[0], bare.language) == (chip, (__file__, 10), "triton")
    assert 4 <= cubin.registers("dot") <= 24
    assert {op: set(lines[bare.ops == op]) for op in map(Op, set(bare.ops) - {Op.OTHER})} == {
        Op.GLOBAL_LOAD: {11, 14},
        Op.PRODUCT: {13},
        Op.BARRIER: {16},
        Op.DOUBLE: {17},
        Op.GLOBAL_ATOMIC: {18},
    }

    product, barrier, atomic = (
        int(np.flatnonzero(bare.ops == op)[0]) for op in (Op.PRODUCT, Op.BARRIER, Op.GLOBAL_ATOMIC)
    )
    waits = [(product, "long_scoreboard", 600), (product, "long_scoreboard_not_issued", 500)]
    found = profile_of(cubin, *waits, (barrier + 1, "barrier", 300), (atomic + 1, "drain", 100))
    by_line = np.bincount(lines, found.blamed.sum(axis=1))
    assert by_line[[11, 13, 14, 16, 18]] == pytest.approx([300, 0, 300, 300, 100])
    assert (found.sampled[product].sum(), found.issuing) == (600, 0.5)


@pytest.mark.parametrize("chip", [75, 80, 90, 120])
def test_a_routine_of_the_compiler_counts_on_the_line_that_calls_it(tmp_path, chip):
    cubin = assembled(tmp_path, __file__, line="div.rn.f64 wide, 0d3FF8000000000000, wide;", chip=chip)
    found = profile_of(cubin, (0, "selected", 1))
    lines, double = np.array([line for _, line in found.lines]), found.ops == Op.DOUBLE
    assert set(lines[found.line_of[double]]) == {17, 18, 19}
    assert set(lines[found.blamed_line_of[double]]) == {17, 18}


def test_a_wait_for_a_turn_counts_on_what_takes_the_turns(tmp_path):
    cubin = assembled(tmp_path, __file__)
    ops = profile_of(cubin, (0, "selected", 1)).ops
    (before, inside), (product,) = (np.flatnonzero(ops == op) for op in (Op.GLOBAL_LOAD, Op.PRODUCT))
    samples = (product, "selected", 10), (0, "not_selected", 50), (before, "lg_throttle", 40)
    found = profile_of(cubin, *samples)
    blamed = found.blamed.sum(axis=1)
    assert (found.sampled[0].sum(), blamed[0], blamed[product]) == (50, 0, 60)
    assert (blamed[before] + blamed[inside], blamed[inside] > 0) == (pytest.approx(40), True)


def test_a_loop_that_loads_nothing_has_no_matrix_product(tmp_path, monkeypatch):
    in_registers = PTX.replace("ld.volatile.global.v2.f32 {a, b}, [at + 8];", "add.f32 a, a, sum;")
    monkeypatch.setitem(globals(), "PTX", in_registers)
    assert Op.PRODUCT not in profile_of(assembled(tmp_path, __file__), (0, "selected", 1)).ops


@pytest.mark.parametrize(("operation", "op"), [("mul", Op.PLAIN_DOUBLE), ("div.rn", Op.DOUBLE)])
def test_plain_arithmetic_in_doubles_is_told_from_functions(tmp_path, monkeypatch, operation, op):
    loop = f"{operation}.f64 wide, 0d3FF8000000000000, wide;"
    ptx = PTX.replace("fma.rn.f32 sum, a, b, sum;", loop).replace("cvt.f64.f32 wide, sum;", "")
    monkeypatch.setitem(globals(), "PTX", ptx.replace("again:", "cvt.f64.f32 wide, a; again:"))
    found = profile_of(assembled(tmp_path, __file__), (0, "selected", 1))
    in_loop = np.array([line for _, line in found.lines])[found.line_of] == 13
    assert {*found.ops[in_loop]} & {Op.PLAIN_DOUBLE, Op.DOUBLE} == {op}


def test_the_kernels_of_one_cubin_are_told_apart():
    names = np.frombuffer(b"one\0two\0one\0", np.uint8)
    records, made = np.zeros(3, PC_DATA), Tally(["executed"])
    records["functionName"] = names.ctypes.data + np.array([0, 4, 8])
    made.add(records, np.arange(3), np.zeros(3, int), np.array([1.0, 2.0, 4.0]))
    assert {each.name: made.table(each).sum() for each in made.functions()} == {"one": 5, "two": 2}


def test_without_lines_or_without_code_the_reasons_remain(tmp_path):
    for cubin in (assembled(tmp_path, __file__, lines=False), None):
        found = profile_of(cubin, (3, "barrier", 7))
        assert (found.lines, found.sampled[:, found.reasons.index("barrier")].sum()) == ([], 7)


@pytest.mark.parametrize("own", [__file__, "/tmp/torchinductor_me/ab/generated.py"])
@pytest.mark.parametrize("folder", ["chosen", "cache", "inductor/triton/1"])
def test_tritons_library_lines_count_on_their_callers(tmp_path, monkeypatch, own, folder):
    (entry := tmp_path / folder / "ENTRY").mkdir(parents=True)
    line = f""".loc 2 191 4 // standard.py:191:4 @[ {Path(own).name}:18:9 ]
        red.global.add.f64 [at + 16], wide;
        .loc 1 0 9 // {Path(own).name}:0:9"""
    cubin = assembled(entry, own, "/env/site-packages/triton/language/standard.py", line)
    assert 191 in {at.line for at in source_lines(cubin, "dot")}
    cache = SimpleNamespace(dir=tmp_path / "chosen", get_triton_dir=tmp_path.joinpath)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(knobs=SimpleNamespace(cache=cache)))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    assert {(at.path, at.line > 17) for at in source_lines(cubin, "dot")} == {(own, False), (own, True)}


@pytest.mark.parametrize("opening", ['r"""\n', '"""\\\n\n'])
def test_code_from_a_string_gets_the_lines_of_its_python_file(tmp_path, monkeypatch, opening):
    linecache.clearcache()
    script = tmp_path / "script.py"
    script.write_text(
        f"import os\n\nCODE = {opening}" + "\n" * 8 + '__global__ void dot(float* data) {\n}\n"""\n'
    )
    assert runpy.run_path(str(script))["CODE"].split("\n")[9].startswith("__global__")
    monkeypatch.setitem(sys.modules, "script", SimpleNamespace(__file__=str(script)))
    monkeypatch.chdir(tmp_path)
    assert linecache.getlines("script.py")  # under a second name
    first = source_lines(assembled(tmp_path, "/gone/0123.cubin.cu"), "dot")[0]
    assert (first.path, script.read_text().split("\n")[first.line - 1][:10]) == (str(script), "__global__")


@pytest.mark.parametrize(
    ("name", "path", "language"),
    [
        ("softmax", "kernels.py", "triton"),
        ("triton_poi_fused_add_0", None, "triton"),
        ("_ZN8__main__5totalB2v1", "kernels.py", "numba"),
        ("_ZN8__main__5totalB3v12B5cw51c", None, "numba"),
        ("_Z5scalePf", None, "cuda"),
        ("_ZN2at6native29vectorized_elementwise_kernelILi4E", None, "library"),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_nn_n", None, "library"),
        ("my_gemm", "gemm.cu", "cuda"),
        ("my_gemm", None, "cuda"),
    ],
)
def test_the_language_that_advice_is_given_in(name, path, language):
    assert language_of(name, path) == language
