// Vulkan programs that know nothing of gpugauge. Usage: vulkan SHADER.spv SCENE [NUMBER...]
// Built with -DWINDOW, the scene "frames" presents: to an X window, or without DISPLAY to a headless surface.
#ifdef WINDOW
#define VK_USE_PLATFORM_XCB_KHR
#endif
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#define S(name) .sType = VK_STRUCTURE_TYPE_##name
#define CHECK(call) do { VkResult r = call; if (r < 0) { printf("%s gave %d\n", #call, r); exit(9); } } while (0)
#define EXTENSION(name) ((PFN_##name)vkGetInstanceProcAddr(instance, #name))

static VkInstance instance;
static VkPhysicalDevice physical;
static VkDevice device;
static VkQueue queues[8];
static uint32_t family_count;
static VkQueueFamilyProperties families[8];
static VkPipelineLayout layout;
static VkPipeline pipeline;
static VkDescriptorSet set;
static VkBuffer buffer;
static const char *shader_path;
static uint32_t steps = 1;
static int numbers[8];
static PFN_vkCmdBeginDebugUtilsLabelEXT begin_label;
static PFN_vkCmdEndDebugUtilsLabelEXT end_label;

// What has to be destroyed with the device.
typedef void (*Destroy)(VkDevice, void *, void *);
static struct { Destroy destroy; void *handle; } made[256];
static int made_count;
#define KEEP(destroyer, object) (made[made_count].destroy = (Destroy)destroyer, made[made_count++].handle = object)
#define MAKE(Kind, KIND, ...) ({ \
    Vk##Kind object; \
    CHECK(vkCreate##Kind(device, &(Vk##Kind##CreateInfo){S(KIND##_CREATE_INFO), __VA_ARGS__}, NULL, &object)); \
    KEEP(vkDestroy##Kind, object); \
    object; })

static double microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static long resident_kib(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    if (fscanf(file, "%*d %ld", &pages) != 1) exit(9);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE) / 1024;
}

static void make_pipeline(void) {
    static uint32_t code[4096];
    FILE *file = fopen(shader_path, "rb");
    size_t size = fread(code, 1, sizeof code, file);
    fclose(file);
    VkShaderStageFlags stage = VK_SHADER_STAGE_COMPUTE_BIT;
    VkDescriptorType storage = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    VkShaderModule module = MAKE(ShaderModule, SHADER_MODULE, .codeSize = size, .pCode = code);
    VkDescriptorSetLayout bindings = MAKE(DescriptorSetLayout, DESCRIPTOR_SET_LAYOUT, .bindingCount = 1,
                                          .pBindings = &(VkDescriptorSetLayoutBinding){0, storage, 1, stage});
    layout = MAKE(PipelineLayout, PIPELINE_LAYOUT, .setLayoutCount = 1, .pSetLayouts = &bindings,
                  .pushConstantRangeCount = 1, .pPushConstantRanges = &(VkPushConstantRange){stage, 0, 4});
    VkComputePipelineCreateInfo info = {S(COMPUTE_PIPELINE_CREATE_INFO), .layout = layout, .stage = {
        S(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = stage, .module = module, .pName = "main"}};
    CHECK(vkCreateComputePipelines(device, NULL, 1, &info, NULL, &pipeline));
    KEEP(vkDestroyPipeline, pipeline);

    buffer = MAKE(Buffer, BUFFER, .size = 1 << 16,
                  .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT);
    VkMemoryRequirements needs;
    VkDeviceMemory memory;
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    CHECK(vkAllocateMemory(device, &(VkMemoryAllocateInfo){S(MEMORY_ALLOCATE_INFO), .allocationSize = needs.size,
                           .memoryTypeIndex = __builtin_ctz(needs.memoryTypeBits)}, NULL, &memory));
    KEEP(vkFreeMemory, memory);
    vkBindBufferMemory(device, buffer, memory, 0);
    VkDescriptorPool pool = MAKE(DescriptorPool, DESCRIPTOR_POOL, .maxSets = 1, .poolSizeCount = 1,
                                 .pPoolSizes = &(VkDescriptorPoolSize){storage, 1});
    CHECK(vkAllocateDescriptorSets(device, &(VkDescriptorSetAllocateInfo){S(DESCRIPTOR_SET_ALLOCATE_INFO),
                                   .descriptorPool = pool, .descriptorSetCount = 1, .pSetLayouts = &bindings}, &set));
    vkUpdateDescriptorSets(device, 1, &(VkWriteDescriptorSet){S(WRITE_DESCRIPTOR_SET), .dstSet = set,
                           .descriptorCount = 1, .descriptorType = storage,
                           .pBufferInfo = &(VkDescriptorBufferInfo){buffer, 0, VK_WHOLE_SIZE}}, 0, NULL);
}

static void open_instance(void) {
    const char *extensions[] = {"VK_EXT_debug_utils", "VK_KHR_surface",
                                getenv("DISPLAY") ? "VK_KHR_xcb_surface" : "VK_EXT_headless_surface"};
    VkApplicationInfo application = {S(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {S(INSTANCE_CREATE_INFO), .pApplicationInfo = &application,
                                 .enabledExtensionCount = 1, .ppEnabledExtensionNames = extensions};
#ifdef WINDOW
    info.enabledExtensionCount = 3;
#endif
    CHECK(vkCreateInstance(&info, NULL, &instance));
    CHECK(vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, &physical));
    family_count = 8;
    vkGetPhysicalDeviceQueueFamilyProperties(physical, &family_count, families);
}

// The features are constants, so a layer that wrote to them would crash.
static const VkPhysicalDeviceShaderClockFeaturesKHR shader_clock = {
    S(PHYSICAL_DEVICE_SHADER_CLOCK_FEATURES_KHR), .shaderDeviceClock = 1};
static const VkPhysicalDeviceVulkan12Features features_1_2 = {S(PHYSICAL_DEVICE_VULKAN_1_2_FEATURES)};
static const VkPhysicalDeviceFeatures2 plain_features = {S(PHYSICAL_DEVICE_FEATURES_2), (void *)&features_1_2};
static const VkPhysicalDeviceFeatures2 with_statistics = {
    S(PHYSICAL_DEVICE_FEATURES_2), .features.pipelineStatisticsQuery = 1};

static void open_device(const void *features, const char *extension) {
    VkPhysicalDeviceVulkan11Features v11 = {S(PHYSICAL_DEVICE_VULKAN_1_1_FEATURES), (void *)features, .multiview = 1};
    VkPhysicalDeviceVulkan13Features v13 = {S(PHYSICAL_DEVICE_VULKAN_1_3_FEATURES), &v11,
                                            .dynamicRendering = 1, .synchronization2 = 1};
    VkDeviceQueueCreateInfo wanted[8];
    static const float priority = 1;
    for (uint32_t n = 0; n < family_count; n++)
        wanted[n] = (VkDeviceQueueCreateInfo){S(DEVICE_QUEUE_CREATE_INFO), .queueFamilyIndex = n, 1, &priority};
    CHECK(vkCreateDevice(physical, &(VkDeviceCreateInfo){S(DEVICE_CREATE_INFO), &v13, 0, family_count, wanted,
                         .enabledExtensionCount = !!extension, &extension}, NULL, &device));
    for (uint32_t n = 0; n < family_count; n++) vkGetDeviceQueue(device, n, 0, &queues[n]);
    begin_label = (void *)vkGetDeviceProcAddr(device, "vkCmdBeginDebugUtilsLabelEXT");
    end_label = (void *)vkGetDeviceProcAddr(device, "vkCmdEndDebugUtilsLabelEXT");
    make_pipeline();
}

static void close_device(void) {
    vkDeviceWaitIdle(device);
    while (made_count--) made[made_count].destroy(device, made[made_count].handle, NULL);
    made_count = 0;
    vkDestroyDevice(device, NULL);
}

static void name(VkObjectType type, void *handle, const char *text) {
    EXTENSION(vkSetDebugUtilsObjectNameEXT)(device, &(VkDebugUtilsObjectNameInfoEXT){
        S(DEBUG_UTILS_OBJECT_NAME_INFO_EXT), .objectType = type, (uint64_t)handle, text});
}

static VkCommandBuffer allocate(uint32_t family, VkCommandBufferLevel level, const char *text) {
    VkCommandPool pool = MAKE(CommandPool, COMMAND_POOL, .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                              .queueFamilyIndex = family);
    VkCommandBuffer commands;
    CHECK(vkAllocateCommandBuffers(device, &(VkCommandBufferAllocateInfo){S(COMMAND_BUFFER_ALLOCATE_INFO),
                                   .commandPool = pool, level, 1}, &commands));
    if (text) name(VK_OBJECT_TYPE_COMMAND_BUFFER, commands, text);
    return commands;
}

static VkCommandBuffer begin(VkCommandBuffer commands, VkCommandBufferUsageFlags flags, VkRenderPass inside) {
    VkCommandBufferInheritanceInfo inherited = {S(COMMAND_BUFFER_INHERITANCE_INFO), .renderPass = inside};
    if (inside) flags |= VK_COMMAND_BUFFER_USAGE_RENDER_PASS_CONTINUE_BIT;
    CHECK(vkBeginCommandBuffer(commands, &(VkCommandBufferBeginInfo){S(COMMAND_BUFFER_BEGIN_INFO), .flags = flags, &inherited}));
    return commands;
}

static VkCommandBuffer primary(const char *text) { return begin(allocate(0, 0, text), 0, NULL); }

static void label(VkCommandBuffer commands, const char *text) {
    begin_label(commands, &(VkDebugUtilsLabelEXT){S(DEBUG_UTILS_LABEL_EXT), .pLabelName = text});
}

static void dispatch(VkCommandBuffer commands, int times) {
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0, 1, &set, 0, NULL);
    vkCmdPushConstants(commands, layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4, &steps);
    while (times--) vkCmdDispatch(commands, 1, 1, 1);
}

// A label around some dispatches of 64 invocations each.
static void job(VkCommandBuffer commands, const char *text, int dispatches) {
    label(commands, text);
    dispatch(commands, dispatches);
    end_label(commands);
}

static void run_on(VkQueue queue, int count, VkCommandBuffer *batch) {
    CHECK(vkQueueSubmit(queue, 1, &(VkSubmitInfo){S(SUBMIT_INFO), .commandBufferCount = count, batch}, NULL));
    CHECK(vkQueueWaitIdle(queue));
}

static void run(VkCommandBuffer commands) {
    CHECK(vkEndCommandBuffer(commands));
    run_on(queues[0], 1, &commands);
}

static VkRenderPassBeginInfo render_pass(uint32_t view_mask, const char *text) {
    VkRenderPassMultiviewCreateInfo views = {S(RENDER_PASS_MULTIVIEW_CREATE_INFO), .subpassCount = 1, &view_mask};
    VkRenderPass pass = MAKE(RenderPass, RENDER_PASS, .pNext = view_mask ? &views : NULL, .subpassCount = 1,
                             .pSubpasses = &(VkSubpassDescription){0});
    if (text) name(VK_OBJECT_TYPE_RENDER_PASS, pass, text);
    VkFramebuffer target = MAKE(Framebuffer, FRAMEBUFFER, .renderPass = pass, .width = 8, .height = 4, .layers = 1);
    return (VkRenderPassBeginInfo){S(RENDER_PASS_BEGIN_INFO), .renderPass = pass, target, {.extent = {8, 4}}};
}

static void begin_rendering(VkCommandBuffer commands, VkRenderingFlags flags, uint32_t view_mask) {
    vkCmdBeginRendering(commands, &(VkRenderingInfo){S(RENDERING_INFO), .flags = flags, {.extent = {8, 4}}, 1, view_mask});
}

// The scenes

static void nested(void) {
    VkCommandBuffer commands = allocate(0, 0, "simulate");
    name(VK_OBJECT_TYPE_QUEUE, queues[0], "main");
    for (int n = 0; n < (numbers[0] ?: 3); n++) {
        label(begin(commands, 0, NULL), "step");
        job(commands, "light", 1);
        job(commands, "fwd/heavy", 3);
        end_label(commands);
        dispatch(commands, 2);
        run(commands);
        usleep(numbers[1] * 1000);
    }
}

static void reused(void) {
    VkCommandBuffer commands = begin(allocate(0, 0, "again"), VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, NULL);
    job(commands, "job", 1);
    vkEndCommandBuffer(commands);
    VkCommandBufferSubmitInfo one = {S(COMMAND_BUFFER_SUBMIT_INFO), .commandBuffer = commands}, two[] = {one, one};
    VkSubmitInfo2 batch = {S(SUBMIT_INFO_2), .commandBufferInfoCount = 2, two};
    for (int n = 0; n < 20; n++) CHECK(vkQueueSubmit2(queues[0], 2, (VkSubmitInfo2[]){batch, batch}, NULL));
    VkDeviceGroupSubmitInfo group = {S(DEVICE_GROUP_SUBMIT_INFO), .commandBufferCount = 1, &(uint32_t){1}};
    CHECK(vkQueueSubmit(queues[0], 1, &(VkSubmitInfo){S(SUBMIT_INFO), &group, .commandBufferCount = 1, &commands}, NULL));
}

static void secondaries(void) {
    VkRenderPassBeginInfo pass = render_pass(0, "opaque");
    VkCommandBuffer outside = begin(allocate(0, 1, "physics"), 0, NULL);
    VkCommandBuffer inside = begin(allocate(0, 1, "terrain"), 0, pass.renderPass);
    VkCommandBuffer shared = begin(allocate(0, 1, NULL), VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, NULL);
    job(outside, "solve", 2);
    label(inside, "tiles"), end_label(inside);
    job(shared, "twice", 1);
    vkEndCommandBuffer(outside), vkEndCommandBuffer(inside), vkEndCommandBuffer(shared);
    for (int n = 0; n < 2; n++) {
        VkCommandBuffer commands = primary("frame");
        label(commands, "outer");
        dispatch(commands, 1);
        vkCmdExecuteCommands(commands, 1, &outside);
        end_label(commands);
        vkCmdBeginRenderPass(commands, &pass, VK_SUBPASS_CONTENTS_SECONDARY_COMMAND_BUFFERS);
        label(commands, "world");
        vkCmdExecuteCommands(commands, 1, &inside);
        end_label(commands);
        vkCmdEndRenderPass(commands);
        label(commands, "shared");
        vkCmdExecuteCommands(commands, 2, (VkCommandBuffer[]){shared, shared});
        end_label(commands);
        run(commands);
    }
}

static void passes(void) {
    VkRenderPassBeginInfo stereo = render_pass(7, "three views"), plain = render_pass(0, NULL);
    VkCommandBuffer first = primary("first");
    vkCmdBeginRenderPass(first, &stereo, VK_SUBPASS_CONTENTS_INLINE);
    for (int n = 0; n < 15; n++) label(first, "eye"), end_label(first);
    vkCmdEndRenderPass(first);
    vkCmdBeginRenderPass2(first, &plain, &(VkSubpassBeginInfo){S(SUBPASS_BEGIN_INFO)});
    vkCmdEndRenderPass2(first, &(VkSubpassEndInfo){S(SUBPASS_END_INFO)});
    begin_rendering(first, 0, 3);
    label(first, "dynamic eye"), end_label(first);
    vkCmdEndRendering(first);
    label(first, "across");
    begin_rendering(first, VK_RENDERING_SUSPENDING_BIT, 0);
    vkCmdEndRendering(first);
    vkEndCommandBuffer(first);
    VkCommandBuffer second = primary("second");
    label(second, "between"), end_label(second);
    begin_rendering(second, VK_RENDERING_RESUMING_BIT, 0);
    vkCmdEndRendering(second);
    dispatch(second, 1);
    end_label(second);
    vkEndCommandBuffer(second);
    EXTENSION(vkQueueBeginDebugUtilsLabelEXT)(queues[0], &(VkDebugUtilsLabelEXT){S(DEBUG_UTILS_LABEL_EXT), .pLabelName = "queue"});
    run_on(queues[0], 2, (VkCommandBuffer[]){first, second});
    EXTENSION(vkQueueEndDebugUtilsLabelEXT)(queues[0]);
}

// The buffer that resumes a pass is recorded first, and one that holds only a label runs in between.
static void resumed_first(void) {
    VkCommandBuffer last = primary("last"), between = primary("between"), first = primary("first");
    label(last, "resumed");
    begin_rendering(last, VK_RENDERING_RESUMING_BIT, 0);
    vkCmdEndRendering(last);
    end_label(last);
    job(last, "after", 2);
    label(between, "nothing"), end_label(between);
    job(first, "before", 1);
    begin_rendering(first, VK_RENDERING_SUSPENDING_BIT, 0);
    vkCmdEndRendering(first);
    vkEndCommandBuffer(last), vkEndCommandBuffer(between), vkEndCommandBuffer(first);
    run_on(queues[0], 3, (VkCommandBuffer[]){first, between, last});
    VkCommandBuffer later = primary("later");
    job(later, "compute", 3);
    run(later);
}

static void own_queries(void) {
    VkQueryPool stamps = MAKE(QueryPool, QUERY_POOL, .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = 2);
    VkQueryPool counts = MAKE(QueryPool, QUERY_POOL, .queryType = VK_QUERY_TYPE_PIPELINE_STATISTICS, .queryCount = 1,
                              .pipelineStatistics = VK_QUERY_PIPELINE_STATISTIC_COMPUTE_SHADER_INVOCATIONS_BIT);
    VkCommandBuffer commands = primary(NULL);
    vkCmdResetQueryPool(commands, stamps, 0, 2);
    vkCmdResetQueryPool(commands, counts, 0, 1);
    vkCmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps, 0);
    job(commands, "before", 1);
    vkCmdBeginQuery(commands, counts, 0, 0);
    job(commands, "counted", 2);
    vkCmdEndQuery(commands, counts, 0);
    vkCmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps, 1);
    run(commands);
    uint64_t count, ticks[2];
    CHECK(vkGetQueryPoolResults(device, counts, 0, 1, 8, &count, 8, VK_QUERY_RESULT_64_BIT));
    CHECK(vkGetQueryPoolResults(device, stamps, 0, 2, 16, ticks, 8, VK_QUERY_RESULT_64_BIT));
    printf("%lu %lu\n", count, ticks[1] - ticks[0]);
}

static void every_queue(void) {
    for (uint32_t n = 0; n < family_count; n++) {
        if (!(families[n].queueFlags & (VK_QUEUE_COMPUTE_BIT | VK_QUEUE_TRANSFER_BIT))) continue;
        VkCommandBuffer commands = begin(allocate(n, 0, "fill"), 0, NULL);
        vkCmdFillBuffer(commands, buffer, 0, VK_WHOLE_SIZE, 1);
        vkEndCommandBuffer(commands);
        for (int again = 0; again < 40; again++) run_on(queues[n], 1, &commands);
        printf("%u\n", n);
    }
}

static void spin(void) {
    VkCommandBuffer commands = primary(NULL);
    steps = numbers[0];
    job(commands, "spin", 1);
    vkEndCommandBuffer(commands);
    for (int n = 0; n < 50; n++) run_on(queues[0], 1, &commands);
}

// frames FRAMES THREADS PASSES LABELS DISPATCHES HOST_US PAUSE_US: each thread records that much in each frame,
// and then computes for HOST_US. The first computes for PAUSE_US more before it waits for the GPU. It prints a
// frame's mean time and CPU time on these threads, in microseconds, without the first tenth, and its memory.
static VkRenderPassBeginInfo frame_pass;
static pthread_barrier_t barrier;
static double cpu_us[16];
static VkCommandBuffer recorded[16];

static void compute_for(int us) {
    for (double until = microseconds(CLOCK_THREAD_CPUTIME_ID) + us; microseconds(CLOCK_THREAD_CPUTIME_ID) < until;) {}
}

static void record_frame(long thread) {
    VkCommandBuffer commands = begin(recorded[thread], 0, NULL);
    for (int n = 0; n < numbers[2]; n++) {
        vkCmdBeginRenderPass(commands, &frame_pass, VK_SUBPASS_CONTENTS_INLINE);
        vkCmdEndRenderPass(commands);
    }
    for (int n = 0; n < numbers[3]; n++) job(commands, "object", numbers[4]);
    vkEndCommandBuffer(commands);
    compute_for(numbers[5]);
}

static void *worker(void *thread) {
    for (int n = 0; n < numbers[0]; n++) {
        if (n == numbers[0] / 10) cpu_us[(long)thread] = microseconds(CLOCK_THREAD_CPUTIME_ID);
        pthread_barrier_wait(&barrier);
        record_frame((long)thread);
        pthread_barrier_wait(&barrier);
    }
    cpu_us[(long)thread] = microseconds(CLOCK_THREAD_CPUTIME_ID) - cpu_us[(long)thread];
    return NULL;
}

#ifdef WINDOW
static VkSwapchainKHR swapchain;
static VkSurfaceKHR surface;
static VkFence acquired;

static void open_x_window(void) {
    xcb_connection_t *x = xcb_connect(NULL, NULL);
    xcb_window_t window = xcb_generate_id(x), root = xcb_setup_roots_iterator(xcb_get_setup(x)).data->root;
    xcb_create_window(x, 0, window, root, 0, 0, 16, 16, 0, XCB_WINDOW_CLASS_INPUT_OUTPUT, 0, 0, NULL);
    xcb_map_window(x, window);
    CHECK(vkCreateXcbSurfaceKHR(instance, &(VkXcbSurfaceCreateInfoKHR){S(XCB_SURFACE_CREATE_INFO_KHR),
                                .connection = x, window}, NULL, &surface));
}

static void open_window(void) {
    VkHeadlessSurfaceCreateInfoEXT headless = {S(HEADLESS_SURFACE_CREATE_INFO_EXT)};
    if (getenv("DISPLAY")) open_x_window();
    else CHECK(EXTENSION(vkCreateHeadlessSurfaceEXT)(instance, &headless, NULL, &surface));
    CHECK(vkCreateSwapchainKHR(device, &(VkSwapchainCreateInfoKHR){S(SWAPCHAIN_CREATE_INFO_KHR), .surface = surface, 3,
                               VK_FORMAT_B8G8R8A8_UNORM, 0, {16, 16}, 1, VK_IMAGE_USAGE_COLOR_ATTACHMENT_BIT,
                               .preTransform = 1, .compositeAlpha = 1}, NULL, &swapchain));
    KEEP(vkDestroySwapchainKHR, swapchain);
    acquired = MAKE(Fence, FENCE);
}

static void present(void) {
    uint32_t image;
    CHECK(vkAcquireNextImageKHR(device, swapchain, UINT64_MAX, NULL, acquired, &image));
    vkWaitForFences(device, 1, &acquired, 1, UINT64_MAX);
    vkResetFences(device, 1, &acquired);
    CHECK(vkQueuePresentKHR(queues[0], &(VkPresentInfoKHR){S(PRESENT_INFO_KHR), .swapchainCount = 1, &swapchain, &image}));
}
#else
static void open_window(void) {}
static void present(void) {}
#endif

static void frames(void) {
    int count = numbers[0], threads = numbers[1];
    pthread_t workers[16];
    VkFence done = MAKE(Fence, FENCE);
    open_window();
    frame_pass = render_pass(0, NULL);
    pthread_barrier_init(&barrier, NULL, threads);
    for (long n = 0; n < threads; n++) recorded[n] = allocate(0, 0, NULL);
    for (long n = 1; n < threads; n++) pthread_create(&workers[n], NULL, worker, (void *)n);
    double began_us = 0, began_cpu_us = 0;
    for (int n = 0; n < count; n++) {
        if (n == count / 10) began_us = microseconds(CLOCK_MONOTONIC), began_cpu_us = microseconds(CLOCK_THREAD_CPUTIME_ID);
        pthread_barrier_wait(&barrier);
        record_frame(0);
        pthread_barrier_wait(&barrier);
        CHECK(vkQueueSubmit(queues[0], 1, &(VkSubmitInfo){S(SUBMIT_INFO), .commandBufferCount = threads, recorded}, done));
        present();
        compute_for(numbers[6]);
        vkWaitForFences(device, 1, &done, 1, UINT64_MAX);
        vkResetFences(device, 1, &done);
    }
    double time_us = microseconds(CLOCK_MONOTONIC) - began_us, all_us = microseconds(CLOCK_THREAD_CPUTIME_ID) - began_cpu_us;
    for (int n = 1; n < threads; n++) pthread_join(workers[n], NULL), all_us += cpu_us[n];
    count -= count / 10;
    printf("%.1f %.1f %ld\n", time_us / count, all_us / count, resident_kib());
}

static void two_devices(void) {
    nested();
    close_device();
    open_device(&plain_features, NULL);
    nested();
}

static void without_cleanup(void) {
    nested();
    exit(7);
}

static void until_killed(void) {
    nested();
    puts("ready"), fflush(stdout);
    pause();
}

// The child of a process that has used Vulkan opens a device of its own.
static void forking(void) {
    nested();
    close_device();
    vkDestroyInstance(instance, NULL);
    int status = 0, child = fork();
    if (child) waitpid(child, &status, 0);
    if (status) exit(8);
    open_instance();
    open_device(&plain_features, NULL);
    nested();
}

int main(int count, char **arguments) {
#define SCENE(function, ...) {#function, function, __VA_ARGS__}
    struct { const char *name; void (*play)(void); const void *features; const char *extension; } scenes[] = {
        SCENE(nested), SCENE(reused), SCENE(secondaries), SCENE(passes), SCENE(every_queue), SCENE(two_devices),
        SCENE(without_cleanup), SCENE(until_killed), SCENE(forking), SCENE(resumed_first),
        SCENE(own_queries, &with_statistics),
        SCENE(spin, &shader_clock, "VK_KHR_shader_clock"),
#ifdef WINDOW
        SCENE(frames, NULL, "VK_KHR_swapchain"),
#else
        SCENE(frames),
#endif
    };
    shader_path = arguments[1];
    for (int n = 3; n < count; n++) numbers[n - 3] = atoi(arguments[n]);
    for (size_t n = 0; n < sizeof scenes / sizeof *scenes; n++) {
        if (strcmp(scenes[n].name, arguments[2])) continue;
        open_instance();
        open_device(scenes[n].features ?: &plain_features, scenes[n].extension);
        scenes[n].play();
        close_device();
#ifdef WINDOW
        vkDestroySurfaceKHR(instance, surface, NULL);
#endif
        vkDestroyInstance(instance, NULL);
        return 0;
    }
    return 2;
}
