"""The declarations against the Khronos headers, with the C compiler as the judge."""

import ctypes
import re
import subprocess

import pytest

from gpugauge.backends.opengl import headless, native

OPENGL = "#define GL_GLEXT_PROTOTYPES\n#include <GL/gl.h>\n#include <GL/glext.h>\n"
OPENGL_ES = "#define GL_GLEXT_PROTOTYPES\n#include <GLES3/gl32.h>\n#include <GLES2/gl2ext.h>\n"
EGL = "#define EGL_EGLEXT_PROTOTYPES\n#include <EGL/egl.h>\n#include <EGL/eglext.h>\n"

C_TYPES = {
    None: "void",
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned int",
    ctypes.c_ubyte: "unsigned char",
    ctypes.c_uint64: "khronos_uint64_t",
}
POINTERS = (ctypes.c_void_p, ctypes.c_char_p)


def compile_c(source, *options):
    done = subprocess.run(["cc", *options, "-x", "c", "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def prototype(declarations, name):
    """The result's type and the parameters' types, as the header spells them."""
    found = re.search(rf"{name}\s*\(([^)]*)\)\s*;", declarations)
    result, parameters = re.split(r"[;)\n]", declarations[found.start() - 200 : found.start()])[-1], found[1]
    listed = [] if parameters.strip() == "void" else parameters.split(",")
    return [result.replace("extern", ""), *(re.sub(r"\w+\s*$", "", parameter) for parameter in listed)]


def same_type(spelled, declared):
    if declared in POINTERS:
        return f"__builtin_classify_type(({spelled})0) == __builtin_classify_type((void *)0)"
    return f"__builtin_types_compatible_p({spelled}, {C_TYPES[declared]})"


def check(headers, constants, functions):
    facts = [f"{name} == {value}u" for name, value in constants.items()]
    declarations = compile_c(headers, "-E", "-P")
    for name, signature in functions.items():
        facts += [same_type(*pair) for pair in zip(prototype(declarations, name), signature, strict=True)]
    compile_c(headers + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts), "-fsyntax-only")


def constants_of(module):
    return {name: value for name, value in vars(module).items() if re.match("E?GL_", name)}


def test_opengl_declarations_match_the_headers():
    constants = constants_of(native)
    del constants["GL_GPU_DISJOINT_EXT"]
    constants |= native.STATISTICS
    for start, names in (("", native.INTEL_KINDS), ("DATA_", native.INTEL_TYPES)):
        constants |= {f"GL_PERFQUERY_COUNTER_{start}{name.upper()}_INTEL": n for n, name in names.items()}
    check(OPENGL, constants, native.FUNCTIONS)


def test_opengl_es_declarations_match_the_headers():
    constants = {"GL_GPU_DISJOINT_EXT": native.GL_GPU_DISJOINT_EXT, "GL_TIMESTAMP_EXT": native.GL_TIMESTAMP}
    check(OPENGL_ES, constants, {f"{name}EXT": native.FUNCTIONS[name] for name in native.SUFFIXED_IN_ES})


def test_egl_declarations_match_the_headers():
    check(EGL, constants_of(headless), headless.FUNCTIONS)


def test_a_wrong_declaration_would_be_noticed():
    with pytest.raises(AssertionError, match="GLenum"):
        check(OPENGL, {}, {"glEnable": (None, ctypes.c_int)})


@pytest.mark.parametrize("module", [native, headless])
def test_errors_are_named_as_their_constants(module):
    assert all(getattr(module, name) == code for code, name in module.ERROR_NAMES.items())
