// Lasts as many nanoseconds as its push constant says, by the GPU's own clock.
// spin.spv is made with: glslangValidator -V spin.comp -o spin.spv
#version 450
#extension GL_EXT_shader_realtime_clock : require
layout(local_size_x = 1) in;
layout(push_constant) uniform Job { uint ns; };
layout(binding = 0) buffer Data { uint turns; };

void main() {
    uint start = clockRealtime2x32EXT().x, count = 0;
    while (clockRealtime2x32EXT().x - start < ns) count++;
    turns = count;
}
