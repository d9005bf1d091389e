"""Real WebGPU work whose length can be chosen."""

import functools
import gc

import wgpu.backends.wgpu_native  # it takes seconds, and tests that fork then pay once

import gpugauge as gg
from gpugauge.backends.webgpu import native

SHADER = """
@group(0) @binding(0) var<storage, read_write> data: array<f32>;
@compute @workgroup_size(64) fn work(@builtin(global_invocation_id) id: vec3u) {
    var value = data[id.x];
    for (var i = 0; i < STEPS; i++) { value = sin(value) + 1.0; }
    data[id.x] = value;
}
@vertex fn corner(@builtin(vertex_index) i: u32) -> @builtin(position) vec4f {
    return vec4f(f32(i & 1u) * 4 - 1, f32(i & 2u) * 2 - 1, 0, 1);
}
@fragment fn paint(@builtin(position) at: vec4f) -> @location(0) vec4f { return sin(at); }
"""


def with_only(*features):
    return gg.WebGPU(native.adapters()[0].request_device_sync(required_features=list(features)))


class Jobs:
    def __init__(self, on=None, most_groups=4096, steps=1000):
        self.on = on or gg.WebGPU.create()
        self.device = device = self.on.device
        self.module = device.create_shader_module(code=SHADER.replace("STEPS", str(steps)))
        stage = {"module": self.module, "entry_point": "work"}
        self.pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        self.buffer = device.create_buffer(size=256 * most_groups, usage="STORAGE|COPY_DST")
        self.bindings = device.create_bind_group(
            layout=self.pipeline.get_bind_group_layout(0),
            entries=[{"binding": 0, "resource": {"buffer": self.buffer}}],
        )

    def begin(self, encoder, **options):
        opened = encoder.begin_compute_pass(**options)
        opened.set_pipeline(self.pipeline)
        opened.set_bind_group(0, self.bindings)
        return opened

    def compute(self, encoder, groups=1, **options):
        opened = self.begin(encoder, **options)
        opened.dispatch_workgroups(groups)
        opened.end()

    @functools.cached_property
    def drawing(self):
        pipeline = self.device.create_render_pipeline(
            layout="auto",
            vertex={"module": self.module, "entry_point": "corner"},
            fragment={"module": self.module, "entry_point": "paint", "targets": [{"format": "rgba8unorm"}]},
        )
        target = self.device.create_texture(
            size=(128, 128, 1), format="rgba8unorm", usage="RENDER_ATTACHMENT"
        )
        return pipeline, {"view": target.create_view(), "load_op": "clear", "store_op": "store"}

    def begin_drawing(self, encoder, **options):
        opened = encoder.begin_render_pass(color_attachments=[self.drawing[1]], **options)
        opened.set_pipeline(self.drawing[0])
        return opened

    def submit(self, encoder):
        self.device.queue.submit([encoder.finish()])

    def wait(self):
        native.wait(self.device)


def live_objects():
    gc.collect()
    counts = wgpu.diagnostics.object_counts.get_dict()
    return {kind: row["count"] for kind, row in counts.items() if row["count"]}
