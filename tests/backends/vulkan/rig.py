"""What the Vulkan tests share: a job on gpugauge's own device, and a program with a device of its own."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import vulkan as vk

import gpugauge as gg
from gpugauge.backends.vulkan.demo import Scramble, demo_workloads
from tests.mesa import INTEL_JOB_NS, LAVAPIPE

JOB_NS = round(INTEL_JOB_NS)
# With these checks, the layer speaks when two fills of one buffer may overlap.
STRICT = LAVAPIPE.but(
    VK_LAYER_ENABLES="VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT:"
    "VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT"
)


@contextmanager
def device_with_fill():
    with gg.Vulkan.create() as on, demo_workloads(on) as workloads:
        yield on, workloads["fill"]


@contextmanager
def device_with_job(groups=10, steps=1, **options):
    with gg.Vulkan.create(**options) as on, on.holding() as owned:
        yield on, Scramble(on, owned, groups, steps)


def narrow_timestamps(on, bits):
    on.queue_family = replace(on.queue_family, timestamp_bits=bits)


def submit_timed(timer, workload, setup=None):
    (commands,) = timer.begin()
    if setup:
        setup(commands)
    timer.mark()
    workload(commands)
    timer.mark()
    timer.submit()


def spans(timings):
    return (timings.times_ns[1::2] - timings.times_ns[::2]).tolist()


def count_round(collector, workload):
    for pass_index in range(collector.passes):
        (commands,) = collector.begin(pass_index)
        collector.start()
        workload(commands)
        collector.stop()
    return collector.read()


def gathered(polls):
    return np.concatenate([p.marks for p in polls]), np.concatenate([p.times_ns for p in polls])


class Program(ExitStack):
    """A user's program, written with the `vulkan` package. It enables only what it is told to."""

    def __init__(self, minor_version=1, extensions=(), statistics=False, multiview=False):
        super().__init__()
        application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, minor_version, 0))
        self.instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        self.callback(vk.vkDestroyInstance, self.instance, None)
        self.physical = vk.vkEnumeratePhysicalDevices(self.instance)[0]
        views = vk.VkPhysicalDeviceMultiviewFeatures(multiview=True)
        queue = vk.VkDeviceQueueCreateInfo(pQueuePriorities=[1])  # a list's copy would not keep those alive
        info = vk.VkDeviceCreateInfo(
            pNext=views if multiview else None,
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=list(extensions),
            pEnabledFeatures=vk.VkPhysicalDeviceFeatures(pipelineStatisticsQuery=statistics),
        )
        self.device = vk.vkCreateDevice(self.physical, info, None)
        self.callback(vk.vkDestroyDevice, self.device, None)
        self.queue = vk.vkGetDeviceQueue(self.device, 0, 0)
        self.handles = (self.instance, self.physical, self.device, self.queue)
        self.pool = self.make("CommandPool", flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT)

    def make(self, kind, **fields):
        made = getattr(vk, f"vkCreate{kind}")(self.device, getattr(vk, f"Vk{kind}CreateInfo")(**fields), None)
        self.callback(getattr(vk, f"vkDestroy{kind}"), self.device, made, None)
        return made

    def gauge(self, **options):
        return self.enter_context(gg.Vulkan(*self.handles, 0, **options))

    def job(self, on, steps=1):
        return Scramble(on, self.enter_context(on.holding()), 10, steps)

    def render_pass(self, views=1):
        """A context manager that records an empty render pass."""
        several = vk.VkRenderPassMultiviewCreateInfo(pViewMasks=[2**views - 1])
        subpasses = [vk.VkSubpassDescription()]
        made = self.make("RenderPass", pNext=several if views > 1 else None, pSubpasses=subpasses)
        framebuffer = self.make("Framebuffer", renderPass=made, width=8, height=8, layers=1)
        area = vk.VkRect2D(extent=vk.VkExtent2D(8, 8))
        info = vk.VkRenderPassBeginInfo(renderPass=made, framebuffer=framebuffer, renderArea=area)

        @contextmanager
        def recorded(commands):
            vk.vkCmdBeginRenderPass(commands, info, vk.VK_SUBPASS_CONTENTS_INLINE)
            yield
            vk.vkCmdEndRenderPass(commands)

        return recorded


class Frame:
    """One of a program's command buffers, with its fence."""

    def __init__(self, program):
        self.program = program
        info = vk.VkCommandBufferAllocateInfo(commandPool=program.pool, commandBufferCount=1)
        self._allocated = vk.vkAllocateCommandBuffers(program.device, info)
        self.commands = self._allocated[0]
        self.fence = program.make("Fence", flags=vk.VK_FENCE_CREATE_SIGNALED_BIT)
        program.callback(self.wait)

    def wait(self):
        vk.vkWaitForFences(self.program.device, 1, [self.fence], True, 10**10)

    @contextmanager
    def recording(self):
        self.wait()
        vk.vkBeginCommandBuffer(self.commands, vk.VkCommandBufferBeginInfo())
        yield self.commands
        vk.vkEndCommandBuffer(self.commands)

    def submit(self):
        self.wait()
        vk.vkResetFences(self.program.device, 1, [self.fence])
        vk.vkQueueSubmit(self.program.queue, 1, vk.VkSubmitInfo(pCommandBuffers=[self.commands]), self.fence)
