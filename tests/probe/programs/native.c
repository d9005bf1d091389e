// A program without Python, on the stand-in: threads that fill many buffers, a fork, and an ending of choice.
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int cuInit(void), cuCtxSynchronize(void), stand_in_launch(const char *name, int64_t ns);
int nvtxRangePushA(const char *text), nvtxRangePop(void);

static void forward(void) { stand_in_launch("first", 10); }
static void backward(void) { stand_in_launch("second", 10); }

static void *train(void *name) {
    nvtxRangePushA(name);
    for (int step = 0; step < 15000; step++) {
        forward();
        backward();
    }
    nvtxRangePop();
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t other;
    cuInit();
    pthread_create(&other, NULL, train, "other");
    if (!fork()) return 0;
    train("main");
    pthread_join(other, NULL);
    cuCtxSynchronize();
    wait(NULL);
    if (!strcmp(arguments[1], "_exit") || !strcmp(arguments[1], "exec")) {
        // Neither a child's exec nor one that fails ends this program.
        if (system("echo spawned") || execl("/", "folder", NULL) != -1) return 1;
        if (*arguments[1] == 'e') execlp("sh", "sh", "-c", "exit 4", NULL);
        _exit(3);
    }
    if (!strcmp(arguments[1], "terminated")) {
        raise(SIGTERM);
        pause();
    }
    return 0;
}
