// A program without Python, on the stand-in: threads that fill many buffers, a fork, and an ending of choice.
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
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

static int ended_with(pid_t child, int expected) {
    int status;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == expected;
}

// Children that share our memory call `_exit` and exec, and an exec of our own fails.
static int others_end_and_we_go_on(void) {
    pid_t spawned, child = vfork();
    if (!child) _exit(5);
    char *command[] = {"sh", "-c", "exit 6", NULL};
    return ended_with(child, 5) && !posix_spawn(&spawned, "/bin/sh", NULL, NULL, command, NULL) &&
           ended_with(spawned, 6) && posix_spawn(&spawned, "/absent", NULL, NULL, command, NULL) == ENOENT &&
           !system("exit 0") && execl("/", "folder", NULL) == -1 && errno == EACCES;
}

int main(int count, char **arguments) {
    pthread_t other;
    cuInit();
    pthread_create(&other, NULL, train, "other");
    if (!fork()) return 0;
    wait(NULL);
    if (!others_end_and_we_go_on()) return 1;
    train("main");
    pthread_join(other, NULL);
    cuCtxSynchronize();
    if (!strcmp(arguments[1], "_exit")) _exit(3);
    if (!strcmp(arguments[1], "exec")) execlp("sh", "sh", "-c", "exit 4", NULL);
    if (!strcmp(arguments[1], "handler")) {
        signal(SIGUSR1, _exit);
        raise(SIGUSR1);
    }
    if (!strcmp(arguments[1], "terminated")) {
        raise(SIGTERM);
        pause();
    }
    return 0;
}
