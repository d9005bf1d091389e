"""Small real workloads: a compute shader, a copy and a fill."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_uint32, c_uint64, pointer
from importlib.resources import files

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.functions import address_of, filled
from gpugauge.model.scopes import scope

GROUP_SIZE = 64
_COMPUTE, _STORAGE = c.SHADER_STAGE_COMPUTE_BIT, c.DESCRIPTOR_TYPE_STORAGE_BUFFER


class Scramble:
    """The shader scramble.comp, with a buffer for `groups` groups of 64. Calling it records one dispatch."""

    def __init__(self, on: LogicalDevice, owned: ExitStack, groups: int, steps: int) -> None:
        self._on, self._groups, self.steps = on, groups, steps
        binding = s.DescriptorSetLayoutBinding(
            descriptorType=_STORAGE, descriptorCount=1, stageFlags=_COMPUTE
        )
        bindings = on.make(owned, s.DescriptorSetLayoutCreateInfo(bindingCount=1, pBindings=pointer(binding)))
        info = s.PipelineLayoutCreateInfo(
            setLayoutCount=1,
            pSetLayouts=pointer(c_uint64(bindings)),
            pushConstantRangeCount=1,
            pPushConstantRanges=pointer(s.PushConstantRange(stageFlags=_COMPUTE, size=4)),
        )
        self._layout = on.make(owned, info)
        self._pipeline = _pipeline(on, owned, self._layout)
        self._set = _descriptor_set(on, owned, bindings, on.buffer(owned, groups * GROUP_SIZE * 4))

    def __call__(self, commands: object) -> None:
        vk, handle = self._on.vk, address_of(commands)
        vk.vkCmdBindPipeline(handle, c.PIPELINE_BIND_POINT_COMPUTE, self._pipeline)
        vk.vkCmdBindDescriptorSets(
            handle, c.PIPELINE_BIND_POINT_COMPUTE, self._layout, 0, 1, self._set, 0, None
        )
        vk.vkCmdPushConstants(handle, self._layout, _COMPUTE, 0, 4, byref(c_uint32(self.steps)))
        vk.vkCmdDispatch(handle, self._groups, 1, 1)


def _pipeline(on: LogicalDevice, owned: ExitStack, layout: int) -> c_uint64:
    code = files(__package__).joinpath("scramble.spv").read_bytes()
    module = on.make(owned, s.ShaderModuleCreateInfo(codeSize=len(code), pCode=code))
    stage = s.PipelineShaderStageCreateInfo(stage=_COMPUTE, module=module, pName=b"main")
    info = s.ComputePipelineCreateInfo(stage=stage, layout=layout)
    pipeline: c_uint64 = filled(c_uint64, on.vk.vkCreateComputePipelines, on.handle, 0, 1, info, None)
    owned.callback(on.vk.vkDestroyPipeline, on.handle, pipeline, None)
    return pipeline


def _descriptor_set(on: LogicalDevice, owned: ExitStack, bindings: int, buffer: int) -> c_uint64:
    size = s.DescriptorPoolSize(type=_STORAGE, descriptorCount=1)
    pool = on.make(owned, s.DescriptorPoolCreateInfo(maxSets=1, poolSizeCount=1, pPoolSizes=pointer(size)))
    layouts = pointer(c_uint64(bindings))
    info = s.DescriptorSetAllocateInfo(descriptorPool=pool, descriptorSetCount=1, pSetLayouts=layouts)
    made: c_uint64 = filled(c_uint64, on.vk.vkAllocateDescriptorSets, on.handle, info)
    whole = pointer(s.DescriptorBufferInfo(buffer=buffer, range=c.WHOLE_SIZE))
    write = s.WriteDescriptorSet(dstSet=made, descriptorCount=1, descriptorType=_STORAGE, pBufferInfo=whole)
    on.vk.vkUpdateDescriptorSets(on.handle, 1, write, 0, None)
    return made


@contextmanager
def demo_workloads(on: LogicalDevice) -> Iterator[Mapping[str, Callable[..., object]]]:
    software = on.physical.properties.deviceType == c.PHYSICAL_DEVICE_TYPE_CPU
    groups, size_bytes = (64, 4 << 20) if software else (16384, 64 << 20)
    with on.holding() as owned:
        source, target = (on.buffer(owned, size_bytes) for _ in range(2))

        def fill(commands: object) -> None:
            on.vk.vkCmdFillBuffer(address_of(commands), source, 0, size_bytes, 1)

        def copy(commands: object) -> None:
            region = s.BufferCopy(size=size_bytes)
            on.vk.vkCmdCopyBuffer(address_of(commands), source, target, 1, region)

        compute = Scramble(on, owned, groups, steps=256)

        def step(commands: object) -> None:
            with scope("fill", commands):
                fill(commands)
            with scope("compute", commands):
                compute(commands)

        yield {"compute": compute, "copy": copy, "fill": fill, "step": step}
