// Headless EGL programs that know nothing of gpugauge. Usage: opengl gl|es SCENE [NUMBER...]
#define GL_GLEXT_PROTOTYPES
#include <EGL/egl.h>
#include <EGL/eglext.h>
#include <GL/gl.h>
#include <GL/glext.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static EGLDisplay display;
static EGLConfig config;
static __thread EGLSurface surface;
static int es, numbers[8];

static double microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void attach(GLuint program, GLenum stage, const char *source) {
    const char *parts[] = {es ? "#version 310 es\nprecision highp float;\n" : "#version 450\n", source};
    GLuint shader = glCreateShader(stage);
    glShaderSource(shader, 2, parts, NULL);
    glCompileShader(shader);
    GLint compiled;
    char log[1024];
    glGetShaderiv(shader, GL_COMPILE_STATUS, &compiled);
    glGetShaderInfoLog(shader, sizeof log, NULL, log);
    if (!compiled) puts(log);
    glAttachShader(program, shader);
}

static void use_program(GLenum stage, const char *source, const char *fragment) {
    GLuint program = glCreateProgram();
    attach(program, stage, source);
    if (fragment) attach(program, GL_FRAGMENT_SHADER, fragment);
    glLinkProgram(program);
    glUseProgram(program);
}

static void open_display(void) {
    EGLDeviceEXT devices[8];
    EGLint count = 0;
    ((PFNEGLQUERYDEVICESEXTPROC)eglGetProcAddress("eglQueryDevicesEXT"))(8, devices, &count);
    for (int n = 0; n < count; n++)
        if (eglInitialize(display = eglGetPlatformDisplay(EGL_PLATFORM_DEVICE_EXT, devices[n], NULL), NULL, NULL)) break;
    EGLint wanted[] = {EGL_SURFACE_TYPE, EGL_PBUFFER_BIT, EGL_RENDERABLE_TYPE, EGL_OPENGL_BIT | EGL_OPENGL_ES3_BIT,
                       EGL_BUFFER_SIZE, 32, EGL_NONE};
    eglChooseConfig(display, wanted, &config, 1, &count);
}

static EGLContext open_context(void) {
    eglBindAPI(es ? EGL_OPENGL_ES_API : EGL_OPENGL_API);
    surface = eglCreatePbufferSurface(display, config, (EGLint[]){EGL_WIDTH, 16, EGL_HEIGHT, 8, EGL_NONE});
    EGLContext context = eglCreateContext(display, config, NULL, (EGLint[]){EGL_CONTEXT_MAJOR_VERSION, 3, EGL_NONE});
    if (!eglMakeCurrent(display, surface, surface, context)) puts("no context"), exit(9);
    GLuint vertices;
    glGenVertexArrays(1, &vertices);
    glBindVertexArray(vertices);
    use_program(GL_VERTEX_SHADER,
                "void main() { gl_Position = vec4(gl_VertexID % 2 * 4 - 1, gl_VertexID / 2 * 4 - 1, 0, 1); }",
                "out vec4 color; void main() { color = vec4(1); }");
    return context;
}

static void push(const char *name) { glPushDebugGroup(GL_DEBUG_SOURCE_APPLICATION, 0, -1, name); }

static void draw(int times) {
    while (times--) glDrawArrays(GL_TRIANGLES, 0, 3);
}

static void group(const char *name, int draws) {
    push(name);
    draw(draws);
    glPopDebugGroup();
}

static void scene(void) {
    glPushDebugGroup(GL_DEBUG_SOURCE_APPLICATION, 0, 4, "stepped over");
    group("light", 1);
    group("heavy", 3);
    glPopDebugGroup();
    draw(2);
}

// The scenes

static void nested(void) {
    for (int n = 0; n < (numbers[0] ?: 3); n++) {
        usleep(numbers[1] * 1000);
        scene();
        glFinish();
    }
}

// swaps FRAMES SLOW_FRAME DRAWS: in that frame, "heavy" has so many draws.
static void swaps(void) {
    eglSwapInterval(display, 0);
    for (int n = 0; n < numbers[0]; n++) {
        group("light", 1);
        group("heavy", n == numbers[1] && numbers[2] ? numbers[2] : 3);
        eglSwapBuffers(display, surface);
    }
    glFinish();
}

static void across_flushes(void) {
    push("all");
    for (int n = 0; n < 3; n++) draw(1), glFinish(), usleep(20000);
    glPopDebugGroup();
    draw(1), glFinish();
}

static void *in_own_context(void *unused) {
    EGLContext context = open_context();
    nested();
    eglMakeCurrent(display, NULL, NULL, NULL);
    eglDestroyContext(display, context);
    return unused;
}

static void threads(void) {
    pthread_t others[3];
    for (int n = 0; n < 3; n++) pthread_create(&others[n], NULL, in_own_context, NULL);
    for (int n = 0; n < 3; n++) pthread_join(others[n], NULL);
}

static void display_list(void) {
    glNewList(1, GL_COMPILE);
    glBegin(GL_TRIANGLES), glVertex2f(0, 0), glVertex2f(1, 0), glVertex2f(0, 1), glEnd();
    glEndList();
    for (int n = 0; n < 3; n++) glCallList(1), glFinish();
}

// It leaves an error pending, which it must still find.
static void own_queries(void) {
    GLuint query, vertices;
    scene(), glFinish();
    glGenQueries(1, &query);
    push("counted");
    glBeginQuery(GL_VERTICES_SUBMITTED, query);
    draw(5);
    glEndQuery(GL_VERTICES_SUBMITTED);
    glPopDebugGroup();
    glGetQueryObjectuiv(query, GL_QUERY_RESULT, &vertices);
    glEnable(0);
    scene(), glFinish();
    printf("%u %#x\n", vertices, glGetError());
}

// The shortest time that the host waits for so many dispatches in a group, in microseconds.
static double shortest_us(const char *name, int dispatches) {
    double shortest = 1e9;
    for (int round = 0; round < 20; round++) {
        double began = microseconds(CLOCK_MONOTONIC);
        push(name);
        for (int n = 0; n < dispatches; n++) {
            if (n) glMemoryBarrier(GL_SHADER_STORAGE_BARRIER_BIT);
            glDispatchCompute(1, 1, 1);
        }
        glPopDebugGroup();
        glFinish();
        double took = microseconds(CLOCK_MONOTONIC) - began;
        if (took < shortest) shortest = took;
    }
    return shortest;
}

// compute MICROSECONDS: with a number, a dispatch lasts about that long, and its time by the host's clock is printed.
static void compute(void) {
    use_program(GL_COMPUTE_SHADER,
                "layout(local_size_x = 1) in; layout(binding = 0) buffer Data { uint value; };"
                "layout(location = 0) uniform int steps; void main() { uint x = value;"
                "for (int n = 0; n < steps; n++) x = (x ^ x >> 15) * 1664525u + 1u; value = x; }", NULL);
    GLuint data;
    glGenBuffers(1, &data);
    glBindBufferBase(GL_SHADER_STORAGE_BUFFER, 0, data);
    glBufferData(GL_SHADER_STORAGE_BUFFER, 4, NULL, GL_DYNAMIC_COPY);
    if (numbers[0]) {
        glUniform1i(0, 50000);
        glUniform1i(0, 50000. * numbers[0] / (shortest_us("trial", 2) - shortest_us("trial", 1)));
    }
    double once_us = shortest_us("spin", 1);
    if (numbers[0]) printf("%.1f\n", shortest_us("twice", 2) - once_us);
}

// frames FRAMES GROUPS PAUSE_US: it computes for PAUSE_US, or else waits for the GPU. It prints a frame's mean
// time and this thread's CPU time, in microseconds, without the first tenth.
static void frames(void) {
    double began_us = 0, began_cpu_us = 0;
    int count = numbers[0];
    for (int n = 0; n < count; n++) {
        if (n == count / 10) began_us = microseconds(CLOCK_MONOTONIC), began_cpu_us = microseconds(CLOCK_THREAD_CPUTIME_ID);
        for (int pass = 0; pass < numbers[1]; pass++) group("pass", 1);
        eglSwapBuffers(display, surface);
        numbers[2] ? glFlush() : glFinish();
        double until = microseconds(CLOCK_THREAD_CPUTIME_ID) + numbers[2];
        while (microseconds(CLOCK_THREAD_CPUTIME_ID) < until) {}
    }
    count -= count / 10;
    printf("%.1f %.1f\n", (microseconds(CLOCK_MONOTONIC) - began_us) / count,
           (microseconds(CLOCK_THREAD_CPUTIME_ID) - began_cpu_us) / count);
}

int main(int count, char **arguments) {
#define SCENE(function) {#function, function}
    struct { const char *name; void (*play)(void); } scenes[] = {
        SCENE(nested), SCENE(swaps), SCENE(across_flushes), SCENE(threads), SCENE(display_list),
        SCENE(own_queries), SCENE(compute), SCENE(frames),
    };
    es = !strcmp(arguments[1], "es");
    for (int n = 3; n < count; n++) numbers[n - 3] = atoi(arguments[n]);
    for (size_t n = 0; n < sizeof scenes / sizeof *scenes; n++) {
        if (strcmp(scenes[n].name, arguments[2])) continue;
        open_display();
        open_context();
        scenes[n].play();
        GLenum error = glGetError();
        if (error) printf("OpenGL error %#x\n", error);
        eglTerminate(display);
        return error ? 9 : 0;
    }
    return 2;
}
