// What differs between operating systems.
#include "probe.h"

#ifdef _WIN32
int64_t now_ns(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}
uint32_t thread_id(void) { return GetCurrentThreadId(); }
int thread_is_named(const char *prefix) { return (void)prefix, 0; }
void sleep_us(int64_t microseconds) { Sleep((microseconds + 999) / 1000); }
void start_thread(void *(*run)(void *)) { CloseHandle(CreateThread(NULL, 0, (void *)run, NULL, 0, NULL)); }
void *open_library(const char *name, int only_if_loaded) { return only_if_loaded ? GetModuleHandleA(name) : LoadLibraryA(name); }
void *find_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }
int copy_safely(void *to, uintptr_t from, size_t size) { return ReadProcessMemory(GetCurrentProcess(), (void *)from, to, size, NULL); }
void unshare_memory(void *memory, size_t size) { (void)size, UnmapViewOfFile(memory); }
static void at_exit(void) { gg_finish(settings.patience_ms, EXITING); }
void watch_process(int endings) { if (endings) atexit(at_exit); }

void *share_memory(const char *folder, const void *header, size_t header_size, size_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%lu-%lld.channel", folder, GetCurrentProcessId(), (long long)now_ns());
    HANDLE file = folder ? CreateFileA(path, GENERIC_READ | GENERIC_WRITE, 7, NULL, CREATE_NEW, FILE_ATTRIBUTE_TEMPORARY, NULL) : INVALID_HANDLE_VALUE;
    if (folder && file == INVALID_HANDLE_VALUE) return NULL;
    HANDLE mapping = CreateFileMappingA(file, NULL, PAGE_READWRITE, size >> 32, size, NULL);
    void *memory = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, 0);
    CloseHandle(mapping), CloseHandle(file);
    return memory ? memcpy(memory, header, header_size) : NULL;
}
#else
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>

static __thread uint32_t own_id;
static const int ending_signals[] = {SIGTERM, SIGINT, SIGHUP};

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}
uint32_t thread_id(void) { return own_id ? own_id : (own_id = syscall(SYS_gettid)); }
int thread_is_named(const char *prefix) {
    char name[16];
    return !pthread_getname_np(pthread_self(), name, sizeof name) && !strncmp(name, prefix, strlen(prefix));
}
void sleep_us(int64_t microseconds) { nanosleep(&(struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000}, NULL); }
void *open_library(const char *name, int only_if_loaded) { return dlopen(name, RTLD_LAZY | (only_if_loaded ? RTLD_NOLOAD : 0)); }
void *find_symbol(void *library, const char *name) { return dlsym(library ? library : RTLD_DEFAULT, name); }
void unshare_memory(void *memory, size_t size) { munmap(memory, size); }

// The program's signals must not be handled on our threads.
void start_thread(void *(*run)(void *)) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&thread, NULL, run, NULL)) pthread_setname_np(thread, "gpugauge"), pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Gives 0 where a plain read would crash.
int copy_safely(void *to, uintptr_t from, size_t size) {
    return process_vm_readv(thread_id(), &(struct iovec){to, size}, 1, &(struct iovec){(void *)from, size}, 1, 0) == (ssize_t)size;
}

// The memory has no name, so it takes no room in /dev/shm and cannot be left behind. The collector gets its descriptor.
void *share_memory(const char *folder, const void *header, size_t header_size, size_t size) {
    int file = syscall(SYS_memfd_create, "gpugauge", 1 /* close on exec */), sent = !folder;
    void *memory = ftruncate(file, size) ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED) memcpy(memory, header, header_size);
    if (memory != MAP_FAILED && folder) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
        struct { struct cmsghdr head; int file; } rights = {{.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}, file};
        struct msghdr message = {.msg_iov = &(struct iovec){"c", 1}, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
        int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        sent = !connect(line, (void *)&address, sizeof address) && sendmsg(line, &message, MSG_NOSIGNAL) == 1;
        close(line);
        if (!sent) munmap(memory, size);
    }
    close(file);
    return memory != MAP_FAILED && sent ? memory : NULL;
}

// CUPTI cannot be called here, so the flushing thread saves the records and sends the signal again. This thread waits for
// that, but not for long: it may hold one of CUPTI's locks. A timer ends the process even if the flush never does.
static void on_signal(int number) {
    if (!LOAD(is_flushing)) {
        EACH_CHANNEL(channel) STORE(channel->ended_ns, now_ns());
        kill(getpid(), number);
        return;
    }
    int timer;
    syscall(SYS_timer_create, CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number}, &timer);
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value.tv_sec = 3}, NULL);
    STORE(ending_signal, number);
    sleep_us(250000);
}

static void at_exit(void) { gg_finish(settings.patience_ms, EXITING); }

static void in_child(void) { own_id = 0, forget_cupti(), forget_parent(), forget_threads(); }

// Exit handlers run in reverse order, so ours is added again after CUPTI has added its own.
void watch_process(int endings) {
    static int watches_forks;
    if (!watches_forks++) pthread_atfork(NULL, NULL, in_child);
    if (!endings) return;
    atexit(at_exit);
    EACH(number, ending_signals) {
        struct sigaction before, ours = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART | SA_ONSTACK};
        if (!sigaction(*number, NULL, &before) && before.sa_handler == SIG_DFL) sigaction(*number, &ours, NULL);
    }
}
#endif
