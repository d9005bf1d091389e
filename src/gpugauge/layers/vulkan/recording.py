"""The hooks of the functions that make and record command buffers."""

import struct
from collections import defaultdict
from ctypes import c_char_p
from typing import Any

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.layers import records as r
from gpugauge.layers.hooks import MEMORY, Function, Hook, word, words
from gpugauge.layers.log import labels
from gpugauge.layers.vulkan.commands import Commands
from gpugauge.layers.vulkan.device import Device, Family, devices
from gpugauge.probe.protocol import When

LABEL_NAME = s.DebugUtilsLabelEXT.pLabelName.offset  # a debug marker has its name there too
# Of a VkRenderPassBeginInfo: renderPass, framebuffer and renderArea, as bytes and as numbers.
_PASS_KEY = struct.Struct(f"{s.RenderPassBeginInfo.renderPass.offset}x32s").unpack_from
_PASS_FIELDS = struct.Struct("QQ8xII").unpack
# Of a VkRenderingInfo: flags, width, height, viewMask, colorAttachmentCount and the first two pointers.
_RENDERING_FIELDS = struct.Struct(f"{s.RenderingInfo.flags.offset}xI8xII4xIIQQ").unpack_from
_IMAGE_VIEW, _CONTENTS = s.RenderingAttachmentInfo.imageView.offset, s.SubpassBeginInfo.contents.offset
_PASSES_KNOWN = 4096
_SECONDARY = c.SUBPASS_CONTENTS_SECONDARY_COMMAND_BUFFERS

command_buffers: dict[int, Commands] = {}
# Both by device and command pool.
_families: dict[tuple[Device, int], Family | None] = {}
_allocated: defaultdict[tuple[Device, int], set[int]] = defaultdict(set)


def _made_pool(result: int, _began_ns: int, handle: int, info_address: int, _: int, made: int) -> None:
    if result >= 0:
        device, info = devices[word(handle)], s.CommandPoolCreateInfo.from_address(info_address)
        protected = info.flags & c.COMMAND_POOL_CREATE_PROTECTED_BIT
        _families[device, word(made)] = None if protected else device.families.get(info.queueFamilyIndex)


def _allocated_buffers(result: int, _began_ns: int, handle: int, info_address: int, made: int) -> None:
    if result < 0:
        return
    device, info = devices[word(handle)], s.CommandBufferAllocateInfo.from_address(info_address)
    family, secondary = _families[device, info.commandPool], info.level == 1
    for commands in words(made, info.commandBufferCount):
        command_buffers[commands] = Commands(device, family, commands, secondary)
        _allocated[device, info.commandPool].add(commands)


def _free_buffers(handle: int, pool: int, count: int, array: int) -> None:
    allocated = _allocated[devices[word(handle)], pool]
    for commands in allocated.intersection(words(array, count)):
        allocated.remove(commands)
        command_buffers.pop(commands).free()


def _destroy_pool(handle: int, pool: int) -> None:
    _forget_pool(devices[word(handle)], pool)


def _forget_pool(device: Device, pool: int) -> None:
    _families.pop((device, pool), None)
    for commands in _allocated.pop((device, pool), ()):
        command_buffers.pop(commands).free()


def forget(device: Device) -> None:
    for owner, pool in list(_families):
        if owner is device:
            _forget_pool(device, pool)


def _began(result: int, _began_ns: int, handle: int, info_address: int) -> None:
    if result >= 0:
        command_buffers[handle].begin(info_address)


def _end(handle: int) -> None:
    command_buffers[handle].end()


def _execute(handle: int, count: int, array: int) -> None:
    commands = command_buffers[handle]
    for secondary in words(array, count):
        commands.execute(command_buffers[secondary])


def _act(handle: int) -> None:
    if (commands := command_buffers.get(handle)) and commands.fresh:
        commands.act()
        commands.resume_counting()


# Labels. A command buffer is unknown here if its device is not recorded.


def _begin_label(handle: int, label: int, name_at: Any = c_char_p.from_address) -> None:
    commands = command_buffers.get(handle)
    if commands and commands.sees_labels:
        labels.opened += 1
        commands.mark(r.OPEN_LABEL, name_at(label + LABEL_NAME).value)


def _end_label(handle: int) -> None:
    commands = command_buffers.get(handle)
    if commands and commands.sees_labels:
        commands.mark(r.CLOSE_LABEL)


def on_scope(name: bytes | None, handle: int) -> None:
    """A `gg.scope` that names a command buffer is a label in it, as far as it lies within its recording."""
    commands, opens = command_buffers.get(handle), name is not None
    if not commands or not commands.sees_labels or commands.scopes is None or not (opens or commands.scopes):
        return
    commands.scopes += 1 if opens else -1
    labels.opened += opens
    if commands.counting:
        commands.counting.pause()
    commands.mark(r.OPEN_LABEL if opens else r.CLOSE_LABEL, name)
    commands.resume_counting()


# Render passes. Their timestamps stand outside them.


def _made_pass(result: int, _began_ns: int, handle: int, info_address: int, _: int, made: int) -> None:
    if result < 0:
        return
    info = s.RenderPassCreateInfo2.from_address(info_address)
    if info.sType == info.S_TYPE:
        masks = [subpass.viewMask for subpass in info.pSubpasses[: info.subpassCount]]
    else:
        multiview = s.find(info.pNext, s.RenderPassMultiviewCreateInfo)
        masks = multiview.pViewMasks[: multiview.subpassCount] if multiview else []
    if any(masks):
        devices[word(handle)].views[word(made)] = max(mask.bit_count() for mask in masks)


def _begin_pass(handle: int, info_address: int, contents: int) -> None:
    commands, key = command_buffers[handle], _PASS_KEY(MEMORY, info_address)
    name, views = commands.device.passes.get(key) or _learn_pass(commands.device, key)
    if commands.step == views == 1 and not contents:  # as in most passes, nothing changes inside it
        commands.mark(r.OPEN_PASS, name)
    else:
        commands.open_pass(name, views, contents != _SECONDARY)


def _learn_pass(device: Device, key: tuple[bytes]) -> tuple[object, int]:
    """Gives a pass's name, or else its size, and the number of its views."""
    (render_pass, framebuffer, *size), names = _PASS_FIELDS(key[0]), device.names
    own = names.get((c.OBJECT_TYPE_RENDER_PASS, render_pass))
    name = own or names.get((c.OBJECT_TYPE_FRAMEBUFFER, framebuffer)) or tuple(size)
    if len(device.passes) >= _PASSES_KNOWN:
        device.passes.clear()
    return device.passes.setdefault(key, (name, device.views.get(render_pass, 1)))


def _begin_pass_2(handle: int, info_address: int, subpass: int) -> None:
    _begin_pass(handle, info_address, word(subpass + _CONTENTS) & 0xFFFFFFFF)


def _next_subpass(handle: int, contents: int) -> None:
    command_buffers[handle].allow(contents != _SECONDARY)


def _next_subpass_2(handle: int, subpass: int) -> None:
    _next_subpass(handle, word(subpass + _CONTENTS) & 0xFFFFFFFF)


def _begin_rendering(handle: int, info_address: int) -> None:
    flags, width, height, view_mask, has_colors, colors, depth = _RENDERING_FIELDS(MEMORY, info_address)
    commands, target = command_buffers[handle], colors if has_colors else depth
    name = target and commands.device.names.get((c.OBJECT_TYPE_IMAGE_VIEW, word(target + _IMAGE_VIEW)))
    if commands.step == 1 and not flags and not view_mask:
        commands.mark(r.OPEN_PASS, name or (width, height))
        return
    commands.open_pass(
        None if flags & c.RENDERING_RESUMING_BIT else name or (width, height),
        view_mask.bit_count() or 1,
        not flags & c.RENDERING_CONTENTS_SECONDARY_COMMAND_BUFFERS_BIT,
    )
    commands.suspending = bool(flags & c.RENDERING_SUSPENDING_BIT)


def _ended_pass(_result: int, _began_ns: int, handle: int) -> None:
    commands = command_buffers[handle]
    if commands.step == 1 and not commands.suspending:
        commands.mark(r.CLOSE_PASS)
    else:
        commands.close_pass()


ACTION = Hook("K", _act, when=When.IF_WATCHED)
_BEGIN_LABEL = Hook("KK", _begin_label, when=When.WHILE_LABELS)
_END_LABEL = Hook("K", _end_label, when=When.WHILE_LABELS)
# Calls at which one stretch of counters ends and the next begins.
_EDGES = {
    "CmdBeginDebugUtilsLabel": _BEGIN_LABEL,
    "CmdEndDebugUtilsLabel": _END_LABEL,
    "CmdDebugMarkerBegin": _BEGIN_LABEL,
    "CmdDebugMarkerEnd": _END_LABEL,
    "CmdBeginRenderPass": Hook("KKI", _begin_pass),
    "CmdBeginRenderPass2": Hook("KKK", _begin_pass_2),
    "CmdBeginRendering": Hook("KK", _begin_rendering),
    "CmdNextSubpass": Hook("KI", _next_subpass),
    "CmdNextSubpass2": Hook("KK", _next_subpass_2),
    **dict.fromkeys(("CmdEndRenderPass", "CmdEndRenderPass2"), Hook("K", after=_ended_pass)),
    **dict.fromkeys(("CmdEndRendering", "CmdEndRendering2"), Hook("K", after=_ended_pass)),
    "CmdExecuteCommands": Hook("KIK", _execute),
}
HOOKS = {
    **_EDGES,
    "CreateCommandPool": Hook("KKKK", after=_made_pool),
    "DestroyCommandPool": Hook("KK", _destroy_pool),
    "AllocateCommandBuffers": Hook("KKK", after=_allocated_buffers),
    "FreeCommandBuffers": Hook("KKIK", _free_buffers),
    "BeginCommandBuffer": Hook("KK", after=_began),
    "EndCommandBuffer": Hook("K", _end),
    **dict.fromkeys(("CreateRenderPass", "CreateRenderPass2"), Hook("KKKK", after=_made_pass)),
}


# With counters


def _between_stretches(hook: Hook, resumes: bool = True) -> Hook:
    """The same hook, with no query of ours active during the call."""

    def before(handle: int, *arguments: int) -> None:
        if (commands := command_buffers.get(handle)) and commands.counting:
            commands.counting.pause()
        if hook.before:
            hook.before(handle, *arguments)

    def after(result: int, _state: None, handle: int, *arguments: int) -> None:
        if hook.after:
            hook.after(result, 0, handle, *arguments)
        if resumes and handle in command_buffers:
            command_buffers[handle].resume_counting()

    return hook._replace(before=before, after=after)


def _made_query_pool(result: int, _began_ns: int, handle: int, info_address: int, _: int, made: int) -> None:
    """A handle may come again for a pool of another kind."""
    counts = s.QueryPoolCreateInfo.from_address(info_address).queryType == c.QUERY_TYPE_PIPELINE_STATISTICS
    if result >= 0:
        devices[word(handle)].is_statistics[word(made)] = counts


def _own_query(change: int) -> Function:
    """Only one query of statistics can be active, so ours gives way to the program's."""

    def note(handle: int, pool: int) -> None:
        commands = command_buffers[handle]
        if commands.fresh:
            commands.act()
        if commands.counting and commands.device.is_statistics.get(pool):
            commands.counting.own_queries += change

    return note


def _draw_meshes(handle: int) -> None:
    """Vulkan forbids most statistics during a mesh draw, so the stretch that holds one is not counted."""
    _act(handle)
    commands = command_buffers[handle]
    if commands.counting and commands.counting.pause():
        commands.events.append(commands.counting.resume(views=0))


COUNTING_HOOKS = {
    **HOOKS,
    **{
        f"CmdDrawMeshTasks{kind}{vendor}": Hook("K", _draw_meshes)
        for kind in ("", "Indirect", "IndirectCount")
        for vendor in ("", "NV")
    },
    **{name: _between_stretches(hook) for name, hook in _EDGES.items()},
    "EndCommandBuffer": _between_stretches(HOOKS["EndCommandBuffer"], resumes=False),
    "CreateQueryPool": Hook("KKKK", after=_made_query_pool),
    **dict.fromkeys(("CmdBeginQuery", "CmdBeginQueryIndexed"), _between_stretches(Hook("KK", _own_query(1)))),
    **dict.fromkeys(("CmdEndQuery", "CmdEndQueryIndexed"), _between_stretches(Hook("KK", _own_query(-1)))),
}
