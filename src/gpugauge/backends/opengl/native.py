"""OpenGL's constants and entry points, as the Khronos headers declare them. A test compares the two."""

from ctypes import c_char_p, c_int, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

# The result's type, then the arguments'. Every pointer is passed as an address.
Signature = tuple[Any, ...]

GL_NO_ERROR = 0
GL_INVALID_ENUM = 0x0500
GL_INVALID_VALUE = 0x0501
GL_INVALID_OPERATION = 0x0502
GL_STACK_OVERFLOW = 0x0503
GL_STACK_UNDERFLOW = 0x0504
GL_OUT_OF_MEMORY = 0x0505
GL_INVALID_FRAMEBUFFER_OPERATION = 0x0506
GL_CONTEXT_LOST = 0x0507
ERROR_NAMES = {code: name for name, code in vars().items() if name.startswith("GL_")}  # those above

GL_VENDOR = 0x1F00
GL_RENDERER = 0x1F01
GL_VERSION = 0x1F02
GL_EXTENSIONS = 0x1F03
GL_NUM_EXTENSIONS = 0x821D
GL_DEVICE_UUID_EXT = 0x9597
GL_DEBUG_OUTPUT = 0x92E0
GL_UNSIGNED_INT = 0x1405
GL_FLOAT = 0x1406

GL_DRAW_FRAMEBUFFER = 0x8CA9
GL_DRAW_FRAMEBUFFER_BINDING = 0x8CA6
GL_BACK_LEFT = 0x0402
GL_BACK = 0x0405
GL_COLOR_ATTACHMENT0 = 0x8CE0
GL_FRAMEBUFFER_ATTACHMENT_OBJECT_TYPE = 0x8CD0
GL_FRAMEBUFFER_ATTACHMENT_RED_SIZE = 0x8212
GL_FRAMEBUFFER_ATTACHMENT_ALPHA_SIZE = 0x8215
GL_RED_BITS = 0x0D52
GL_ALPHA_BITS = 0x0D55
GL_VIEWPORT = 0x0BA2
GL_WRITE_ONLY = 0x88B9
GL_MAP_READ_BIT = 0x0001
GL_COLOR_BUFFER_BIT = 0x4000
GL_ALL_BARRIER_BITS = 0xFFFFFFFF
GL_TRIANGLES = 0x0004
GL_FRAGMENT_SHADER = 0x8B30
GL_VERTEX_SHADER = 0x8B31
GL_LINK_STATUS = 0x8B82
GL_PROGRAM_OUTPUT = 0x92E4
GL_ACTIVE_RESOURCES = 0x92F5

GL_SYNC_GPU_COMMANDS_COMPLETE = 0x9117
GL_SYNC_FLUSH_COMMANDS_BIT = 0x0001
GL_TIMEOUT_EXPIRED = 0x911B
GL_WAIT_FAILED = 0x911D

GL_QUERY_COUNTER_BITS = 0x8864
GL_CURRENT_QUERY = 0x8865
GL_QUERY_RESULT = 0x8866
GL_QUERY_RESULT_AVAILABLE = 0x8867
GL_QUERY_BUFFER = 0x9192
GL_QUERY_BUFFER_BINDING = 0x9193
GL_TIMESTAMP = 0x8E28
GL_GPU_DISJOINT_EXT = 0x8FBB

GL_SAMPLES_PASSED = 0x8914
GL_PRIMITIVES_GENERATED = 0x8C87
# The targets of the pipeline statistics, in the order of the table that all APIs share.
STATISTICS = {
    "GL_VERTICES_SUBMITTED": 0x82EE,
    "GL_PRIMITIVES_SUBMITTED": 0x82EF,
    "GL_VERTEX_SHADER_INVOCATIONS": 0x82F0,
    "GL_GEOMETRY_SHADER_INVOCATIONS": 0x887F,
    "GL_GEOMETRY_SHADER_PRIMITIVES_EMITTED": 0x82F3,
    "GL_CLIPPING_INPUT_PRIMITIVES": 0x82F6,
    "GL_CLIPPING_OUTPUT_PRIMITIVES": 0x82F7,
    "GL_FRAGMENT_SHADER_INVOCATIONS": 0x82F4,
    "GL_TESS_CONTROL_SHADER_PATCHES": 0x82F1,
    "GL_TESS_EVALUATION_SHADER_INVOCATIONS": 0x82F2,
    "GL_COMPUTE_SHADER_INVOCATIONS": 0x82F5,
}

GL_COUNTER_TYPE_AMD = 0x8BC0
GL_COUNTER_RANGE_AMD = 0x8BC1
GL_UNSIGNED_INT64_AMD = 0x8BC2
GL_PERCENTAGE_AMD = 0x8BC3
GL_PERFMON_RESULT_AVAILABLE_AMD = 0x8BC4
GL_PERFMON_RESULT_SIZE_AMD = 0x8BC5
GL_PERFMON_RESULT_AMD = 0x8BC6

GL_PERFQUERY_GLOBAL_CONTEXT_INTEL = 0x0001
GL_PERFQUERY_DONOT_FLUSH_INTEL = 0x83F9
# GL_PERFQUERY_COUNTER_..._INTEL and GL_PERFQUERY_COUNTER_DATA_..._INTEL
_KINDS = ("event", "duration_norm", "duration_raw", "throughput", "raw", "timestamp")
INTEL_KINDS = dict(enumerate(_KINDS, 0x94F0))
INTEL_TYPES = dict(enumerate(("uint32", "uint64", "float", "double", "bool32"), 0x94F8))
GL_PERFQUERY_QUERY_NAME_LENGTH_MAX_INTEL = 0x94FD
GL_PERFQUERY_COUNTER_NAME_LENGTH_MAX_INTEL = 0x94FE
GL_PERFQUERY_COUNTER_DESC_LENGTH_MAX_INTEL = 0x94FF

# OpenGL ES has these only with the suffix EXT.
SUFFIXED_IN_ES = frozenset({"glQueryCounter", "glGetQueryObjectui64v"})

FUNCTIONS: dict[str, Signature] = {
    "glGetError": (c_uint,),
    "glGetString": (c_char_p, c_uint),
    "glGetStringi": (c_char_p, c_uint, c_uint),
    "glGetIntegerv": (None, c_uint, c_void_p),
    "glGetInteger64v": (None, c_uint, c_void_p),
    "glGetUnsignedBytei_vEXT": (None, c_uint, c_uint, c_void_p),
    "glIsEnabled": (c_ubyte, c_uint),
    "glEnable": (None, c_uint),
    "glDisable": (None, c_uint),
    "glFlush": (None,),
    "glFinish": (None,),
    "glMemoryBarrier": (None, c_uint),
    "glFenceSync": (c_void_p, c_uint, c_uint),
    "glClientWaitSync": (c_uint, c_void_p, c_uint, c_uint64),
    "glDeleteSync": (None, c_void_p),
    "glBindBuffer": (None, c_uint, c_uint),
    "glGenFramebuffers": (None, c_int, c_void_p),
    "glBindFramebuffer": (None, c_uint, c_uint),
    "glDeleteFramebuffers": (None, c_int, c_void_p),
    "glGetFramebufferAttachmentParameteriv": (None, c_uint, c_uint, c_uint, c_void_p),
    "glClear": (None, c_uint),
    # Queries
    "glGenQueries": (None, c_int, c_void_p),
    "glDeleteQueries": (None, c_int, c_void_p),
    "glBeginQuery": (None, c_uint, c_uint),
    "glEndQuery": (None, c_uint),
    "glQueryCounter": (None, c_uint, c_uint),
    "glGetQueryiv": (None, c_uint, c_uint, c_void_p),
    "glGetQueryObjectuiv": (None, c_uint, c_uint, c_void_p),
    "glGetQueryObjectui64v": (None, c_uint, c_uint, c_void_p),
    # Programs
    "glIsProgram": (c_ubyte, c_uint),
    "glGetProgramInterfaceiv": (None, c_uint, c_uint, c_uint, c_void_p),
    "glCreateShader": (c_uint, c_uint),
    "glShaderSource": (None, c_uint, c_int, c_void_p, c_void_p),
    "glCompileShader": (None, c_uint),
    "glDeleteShader": (None, c_uint),
    "glCreateProgram": (c_uint,),
    "glAttachShader": (None, c_uint, c_uint),
    "glLinkProgram": (None, c_uint),
    "glGetProgramiv": (None, c_uint, c_uint, c_void_p),
    "glUseProgram": (None, c_uint),
    "glDeleteProgram": (None, c_uint),
    "glGenVertexArrays": (None, c_int, c_void_p),
    "glBindVertexArray": (None, c_uint),
    "glDeleteVertexArrays": (None, c_int, c_void_p),
    "glDrawArrays": (None, c_uint, c_int, c_int),
    # GL_AMD_performance_monitor
    "glGetPerfMonitorGroupsAMD": (None, c_void_p, c_int, c_void_p),
    "glGetPerfMonitorCountersAMD": (None, c_uint, c_void_p, c_void_p, c_int, c_void_p),
    "glGetPerfMonitorGroupStringAMD": (None, c_uint, c_int, c_void_p, c_void_p),
    "glGetPerfMonitorCounterStringAMD": (None, c_uint, c_uint, c_int, c_void_p, c_void_p),
    "glGetPerfMonitorCounterInfoAMD": (None, c_uint, c_uint, c_uint, c_void_p),
    "glGenPerfMonitorsAMD": (None, c_int, c_void_p),
    "glDeletePerfMonitorsAMD": (None, c_int, c_void_p),
    "glSelectPerfMonitorCountersAMD": (None, c_uint, c_ubyte, c_uint, c_int, c_void_p),
    "glBeginPerfMonitorAMD": (None, c_uint),
    "glEndPerfMonitorAMD": (None, c_uint),
    "glGetPerfMonitorCounterDataAMD": (None, c_uint, c_uint, c_int, c_void_p, c_void_p),
    # GL_INTEL_performance_query
    "glGetFirstPerfQueryIdINTEL": (None, c_void_p),
    "glGetNextPerfQueryIdINTEL": (None, c_uint, c_void_p),
    # The specification's prose gives this one eight parameters. The header and the drivers have seven.
    "glGetPerfQueryInfoINTEL": (None, c_uint, c_uint, *[c_void_p] * 5),
    "glGetPerfCounterInfoINTEL": (None, c_uint, c_uint, c_uint, c_void_p, c_uint, *[c_void_p] * 6),
    "glCreatePerfQueryINTEL": (None, c_uint, c_void_p),
    "glDeletePerfQueryINTEL": (None, c_uint),
    "glBeginPerfQueryINTEL": (None, c_uint),
    "glEndPerfQueryINTEL": (None, c_uint),
    "glGetPerfQueryDataINTEL": (None, c_uint, c_uint, c_int, c_void_p, c_void_p),
}
