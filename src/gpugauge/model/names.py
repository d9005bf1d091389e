"""Names of kernels and processes that people can read."""

import fnmatch
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import zip_longest

_LONGEST = 80
_MOST_HINTS, _LONGEST_HINT = 2, 16
_WORD = re.compile(r"[A-Za-z0-9]+")
_TOKEN = re.compile(r"[<>()]|[^<>()]+")
_NOISE = re.compile(r"\(anonymous namespace\)::|<unnamed>::|\s*\[clone [^\]]*\]|\.kd$|^void ")
_QUALIFIED = re.compile(r"[A-Za-z_]\w*(?:::[A-Za-z_]\w*)*")
_MANGLED_PART = re.compile(r"L?(\d{1,4})")
# A library's generic kernel says what it does only in a template argument.
_GENERIC = re.compile(r"elementwise|^reduce_kernel|^multi_tensor_apply|^Kernel\d?$|^(device_)?kernel$")
_PLUMBING = re.compile(
    r"gpu_kernel\w*|(A|B)?(Unary|Binary)(Op)?(Functor|Scalar\w*)|TensorIterator\w*|TensorList\w*|ReduceOp"
    r"|func_wrapper_t|\w*OffsetCalculator|[Aa]rray|operator|lambda|enable_if|type|Half|BFloat16|complex"
    r"|(unsigned|signed|const|void|bool|char|short|int|long|float|double|true|false)"
)


@functools.lru_cache(maxsize=4096)
def short_name(full: str) -> str:
    """A C++ name without its return type, namespaces, template arguments and parameters.

    A generic kernel keeps the functor that it applies, as in `elementwise_kernel<MulFunctor>`.
    Names that are not C++ stay as they are. Different kernels can share a short name.
    """
    name = _NOISE.sub("", full.strip())
    if name.startswith("_Z"):
        name = _mangled_function(name) or name
    elif full.startswith("void ") or re.match(r"[A-Za-z_]\w*(::|<|\()", name):
        name = _function(name) or name
    return (name if len(name) <= _LONGEST else name[: _LONGEST - 3] + "...") or full


def distinct_short_names(names: Iterable[str]) -> dict[str, str]:
    """The short name of each. Where several share one, it is followed by words in which they differ."""
    sharing = defaultdict(list)
    for name in sorted(set(names)):
        sharing[short_name(name)].append(name)
    distinct = {}
    for short, alike in sharing.items():
        if len(alike) == 1:
            distinct[alike[0]] = short
            continue
        words = [_WORD.findall(name) for name in alike]
        differing = [at for at, column in enumerate(zip_longest(*words)) if len(set(column)) > 1]
        seen: Counter[str] = Counter()
        for name, own in zip(alike, words, strict=True):
            hint = ", ".join(own[at][-_LONGEST_HINT:] for at in differing[:_MOST_HINTS] if at < len(own))
            seen[hint] += 1
            distinct[name] = f"{short} [{hint}]" + (f" #{seen[hint]}" if seen[hint] > 1 else "")
    return distinct


def process_name(name: str | None, pid: int | None) -> str:
    if pid is None:
        return name or "Unknown process"
    return f"{name} ({pid})" if name else f"Process {pid}"


def _function(signature: str) -> str | None:
    outside, arguments, depth = "", "", 0
    for token in _TOKEN.findall(signature):
        if token == "(" and depth == 0:
            break
        depth += token in "<("
        if depth == 0:
            outside += token
            # What came before a space was the return type.
            arguments = "" if " " in token.rstrip() else arguments
        else:
            arguments += token
        depth -= token in ">)"
    words = outside.split()
    if not words or not _QUALIFIED.fullmatch(words[-1]):
        return None
    *namespaces, function = words[-1].split("::")
    # An operator such as aten::add has neither parameters nor template arguments, and needs its namespace.
    if namespaces and outside == signature:
        return None
    functor = _functor(arguments) if _GENERIC.search(function) else None
    return f"{function}<{functor}>" if functor else function


def _functor(arguments: str) -> str | None:
    names = (match.rpartition("::")[2] for match in _QUALIFIED.findall(re.sub(r"\b\d\w*", "", arguments)))
    return next((name for name in names if not _PLUMBING.fullmatch(name)), None)


def _mangled_function(name: str) -> str | None:
    """The function's own name, which the Itanium scheme spells out after its length."""
    nested = name.startswith("_ZN")
    at, function = 3 if nested else 2, None
    while (length := _MANGLED_PART.match(name, at)) and (nested or function is None):
        at = length.end() + int(length[1])
        function = name[length.end() : at]
    return function


def name_pattern(text: str) -> re.Pattern[str]:
    """To `search` names with. The text may be a regular expression, a glob, or a plain part of a name."""
    forms = [re.escape(text), f"^{fnmatch.translate(text)}"]
    try:
        return re.compile("|".join([text, *forms]))
    except re.error:
        return re.compile("|".join(forms))


COMMUNICATION = re.compile(
    # NCCL and RCCL with MSCCL, NVSHMEM, and the all-reduces of vLLM and Transformer Engine.
    r"(?<![a-z])(nccl|rccl|msccl|nvshmem)|\d(nccl|rccl)|cross_device_reduce|quickreduce|userbuffers_"
    # The dispatch and combine of mixture-of-experts layers: DeepEP, MoRI and TensorRT-LLM.
    r"|deep_ep(::|\d+)(intra|inter)node|Ep(Dispatch|Combine)(Intra|Inter)Node|moeA2A"
    # Any kernel named for a collective. Template arguments and Inductor's fused neighbours do not count.
    r"|^(?!triton_)(\(anonymous namespace\)|<unnamed>|[^<(])*?"
    r"((?<!sm)all_?(reduce|gather|to_?all)|reduce_?scatter)",
    re.IGNORECASE,
)
