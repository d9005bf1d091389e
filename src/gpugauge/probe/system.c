// What differs between operating systems: time, threads, libraries, shared memory, and how a process ends.
#include "probe.h"

int ending_signal;  // one that is to end the process as soon as its records are saved

static void at_exit(void) { gg_finish(settings.patience_ms, EXITING); }

#ifdef _WIN32

int64_t now_ns(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (__int128)ticks.QuadPart * 1000 * MS / rate.QuadPart;
}

uint32_t thread_id(void) { return GetCurrentThreadId(); }
int thread_is_named(const char *prefix __attribute__((unused))) { return 0; }
void sleep_us(int64_t microseconds) { Sleep((microseconds + 999) / 1000); }
void start_thread(void *(*run)(void *)) { CloseHandle(CreateThread(NULL, 0, (void *)run, NULL, 0, NULL)); }
void *find_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }
void unshare_memory(void *memory __attribute__((unused)), size_t size __attribute__((unused))) {}
void populate(void *memory __attribute__((unused)), size_t size __attribute__((unused))) {}
void end_by_signal(void) {}

void *open_library(const char *name, int only_if_loaded) {
    return only_if_loaded ? GetModuleHandleA(name) : LoadLibraryA(name);
}

int copy_safely(void *to, uintptr_t from, size_t size) {
    return ReadProcessMemory(GetCurrentProcess(), (void *)from, to, size, NULL);
}

// The collector finds the file in its folder.
Header *share_memory(const char *folder, const Header *header, size_t size) {
    HANDLE file = INVALID_HANDLE_VALUE;
    if (folder) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%lu-%lld.channel", folder, GetCurrentProcessId(), now_ns());
        file = CreateFileA(path, GENERIC_READ | GENERIC_WRITE, 7, 0, CREATE_NEW, FILE_ATTRIBUTE_TEMPORARY, 0);
        if (file == INVALID_HANDLE_VALUE) return NULL;
    }
    HANDLE mapping = CreateFileMappingA(file, NULL, PAGE_READWRITE, size >> 32, size, NULL);
    void *memory = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, 0);
    CloseHandle(mapping);
    CloseHandle(file);
    return memory ? memcpy(memory, header, sizeof *header) : NULL;
}

void watch_process(int endings) {
    if (endings) atexit(at_exit);
}

#else
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>

static __thread uint32_t own_id;

// The clock of Python's time.perf_counter_ns.
int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000ll * MS + now.tv_nsec;
}

uint32_t thread_id(void) { return own_id ? own_id : (own_id = syscall(SYS_gettid)); }
void sleep_us(int64_t microseconds) { usleep(microseconds); }
void *find_symbol(void *library, const char *name) { return dlsym(library ? library : RTLD_DEFAULT, name); }
void unshare_memory(void *memory, size_t size) { munmap(memory, size); }
void populate(void *memory, size_t size) { madvise(memory, size, 23 /* MADV_POPULATE_WRITE */); }

void *open_library(const char *name, int only_if_loaded) {
    return dlopen(name, RTLD_LAZY | (only_if_loaded ? RTLD_NOLOAD : 0));
}

int thread_is_named(const char *prefix) {
    char name[16];
    return !pthread_getname_np(pthread_self(), name, sizeof name) && !strncmp(name, prefix, strlen(prefix));
}

// The thread blocks all signals, so that the program's handlers never run on it.
void start_thread(void *(*run)(void *)) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&thread, NULL, run, NULL)) {
        pthread_setname_np(thread, "gpugauge");
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Gives 0 where a plain read would crash.
int copy_safely(void *to, uintptr_t from, size_t size) {
    struct iovec ours = {to, size}, theirs = {(void *)from, size};
    ssize_t copied = process_vm_readv(thread_id(), &ours, 1, &theirs, 1, 0);
    if (copied < 0 && errno != EFAULT) {  // some containers forbid the call, and this way is slower
        int file = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
        copied = pread(file, to, size, from);
        close(file);
    }
    return copied == (ssize_t)size;
}

static int send_descriptor(const char *folder, int file) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    union { char bytes[CMSG_SPACE(sizeof file)]; struct cmsghdr head; } rights = {{0}};
    rights.head.cmsg_len = CMSG_LEN(sizeof file);
    rights.head.cmsg_level = SOL_SOCKET;
    rights.head.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.head), &file, sizeof file);
    struct iovec byte = {"", 1};
    struct msghdr message = {
        .msg_iov = &byte, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int sent = !connect(line, (void *)&address, sizeof address) && sendmsg(line, &message, MSG_NOSIGNAL) == 1;
    close(line);
    return sent;
}

// The memory has no name, so it takes no room in /dev/shm and cannot be left behind.
Header *share_memory(const char *folder, const Header *header, size_t size) {
    int file = syscall(SYS_memfd_create, "gpugauge", 1 /* MFD_CLOEXEC */);
    Header *memory = MAP_FAILED;
    if (!ftruncate(file, size)) memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED) {
        *memory = *header;
        if (folder && !send_descriptor(folder, file)) {
            munmap(memory, size);
            memory = MAP_FAILED;
        }
    }
    close(file);
    return memory == MAP_FAILED ? NULL : memory;
}

void end_by_signal(void) {
    int number = LOAD(ending_signal);
    if (!number) return;
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

// CUPTI cannot be called here, so the flushing thread saves the records and sends the signal again. This
// thread waits for that, but not for good: it may hold one of CUPTI's locks.
static void on_signal(int number) {
    struct sigaction now;
    // A handler that took the place of ours may call it, where it would not have called the default.
    if (sigaction(number, NULL, &now) || now.sa_handler != on_signal) return;
    STORE(ending_signal, number);
    if (!LOAD(is_flushing)) return gg_finish(0, EXITING);
    // The process must end even if the flush never does.
    int timer;
    struct sigevent killing = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    if (!syscall(SYS_timer_create, CLOCK_MONOTONIC, &killing, &timer))
        syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value.tv_sec = 5}, NULL);
    sleep_us(250000);
}

static void in_child(void) {
    own_id = ending_signal = 0;
    forget_cupti();
    forget_parent();
    forget_threads();
}

// With `endings`, the records are saved at exit and at a signal that the program does not handle itself.
// Exit handlers run in reverse order, so it is called again once CUPTI has added its own.
void watch_process(int endings) {
    static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};
    static int watches_forks;
    if (!SWAP(watches_forks, 1)) pthread_atfork(NULL, NULL, in_child);
    if (!endings) return;
    atexit(at_exit);
    if (getpid() == 1) return;  // the first process of a container does not end by such a signal
    EACH(number, numbers) {
        struct sigaction before, ours = {.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_ONSTACK};
        if (!sigaction(*number, NULL, &before) && before.sa_handler == SIG_DFL)
            sigaction(*number, &ours, NULL);
    }
}
#endif
