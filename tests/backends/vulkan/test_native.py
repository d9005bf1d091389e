"""The C compiler checks every declaration against the Vulkan headers."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from gpugauge.backends.graphics.counters import STATISTICS
from gpugauge.backends.vulkan import constants, structs
from gpugauge.backends.vulkan.functions import SIGNATURES

HEADER = Path("/usr/include/vulkan/vulkan_core.h")
pytestmark = pytest.mark.skipif(not HEADER.exists(), reason="needs the Vulkan headers (libvulkan-dev)")

STRUCTS = [
    kind
    for kind in vars(structs).values()
    if isinstance(kind, type)
    and issubclass(kind, ctypes.Structure | ctypes.Union)
    and hasattr(kind, "_fields_")
]


def complaints(claims):
    source = "#define VK_ENABLE_BETA_EXTENSIONS\n#include <stddef.h>\n#include <vulkan/vulkan.h>\n"
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-x", "c", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=False).stderr


def test_a_false_claim_is_noticed():
    assert "sizeof(VkBool32) == 1" in complaints(["sizeof(VkBool32) == 1"])


def field_claims(kind):
    name = f"Vk{kind.__name__}"
    yield f"sizeof({name}) == {ctypes.sizeof(kind)}"
    for field, declared in kind._fields_:
        if not field.startswith("_"):
            member = f"(({name} *)0)->{field}"
            yield f"offsetof({name}, {field}) == {getattr(kind, field).offset}"
            yield f"sizeof({member}) == {ctypes.sizeof(declared)}"
            yield f"_Generic({member}, float: 1, default: 0) == {int(declared is ctypes.c_float)}"
    if issubclass(kind, structs.Chained):
        words = re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=ID)(?=P)", "_", kind.__name__.replace("12", "1_2_"))
        yield f"VK_STRUCTURE_TYPE_{words.upper()} == {kind.S_TYPE}"


def test_structures():
    assert len(STRUCTS) > 50
    assert complaints([claim for kind in STRUCTS for claim in field_claims(kind)]) == ""


def test_constants():
    values = {name: value for name, value in vars(constants).items() if name.isupper()}
    values |= {result.name: result.value for result in constants.Result}
    claims = [f"VK_{name} == {value}ull" for name, value in values.items() if isinstance(value, int)]
    for name, value in values.items():
        if isinstance(value, tuple):
            suffix = "KHR" if "COUNTER_" in name else "INTEL"
            claims += [f"VK_{name[:-1]}_{word.upper()}_{suffix} == {at}" for at, word in enumerate(value)]
        elif isinstance(value, str):
            headers = HEADER.read_text() + HEADER.with_name("vulkan_beta.h").read_text()
            assert re.search(rf'#define VK_{name} +"{value}"', headers)
    assert complaints(claims) == ""


def test_statistics_are_in_the_order_of_their_bits():
    flags = {
        "vertices_submitted": "INPUT_ASSEMBLY_VERTICES",
        "primitives_submitted": "INPUT_ASSEMBLY_PRIMITIVES",
        "clipper_invocations": "CLIPPING_INVOCATIONS",
        "clipper_primitives_out": "CLIPPING_PRIMITIVES",
        "tessellation_control_patches": "TESSELLATION_CONTROL_SHADER_PATCHES",
        "tessellation_evaluation_invocations": "TESSELLATION_EVALUATION_SHADER_INVOCATIONS",
    }
    claims = [
        f"VK_QUERY_PIPELINE_STATISTIC_{flags.get(name, name.upper())}_BIT == {1 << bit}"
        for bit, name in enumerate(STATISTICS)
    ]
    assert complaints(claims) == ""


def signature_claims(name, header):
    result, parameters = re.search(rf"typedef (\w+) \(VKAPI_PTR \*PFN_{name}\)\((.*)\);", header).groups()
    declared_result, *arguments = SIGNATURES[name]
    assert result == ("void" if declared_result is None else "VkResult"), name
    for parameter, argument in zip(parameters.split(", "), arguments, strict=True):
        c_type = parameter.removeprefix("const ").rsplit(" ", 1)[0]
        yield f"sizeof({c_type}) == {ctypes.sizeof(argument)}"
        if issubclass(argument, ctypes._Pointer):
            yield f"sizeof(*({c_type})0) == {ctypes.sizeof(argument._type_)}"
            if argument._type_ in STRUCTS:
                yield f"__builtin_types_compatible_p({c_type}, Vk{argument._type_.__name__} *)"


def test_signatures():
    header = HEADER.read_text()
    assert complaints([claim for name in SIGNATURES for claim in signature_claims(name, header)]) == ""
