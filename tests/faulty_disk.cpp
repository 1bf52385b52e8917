// Preloaded into a process, this runs a shell command just before chosen file system calls.
//
// Each call is described as "VERB PATH", such as "rename run/checkpoints/step-000002". Of those that match the regular
// expression $FAULT_AT, $FAULT_SKIP are let through, and the next $FAULT_TIMES wait for $FAULT_COMMAND. If the command
// fails, so does the call, with EIO. The command finds the process in $PPID.

#include <dlfcn.h>
#include <limits.h>
#include <regex.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

extern "C" ssize_t readlink(const char*, char*, size_t);

namespace {

regex_t pattern;
std::atomic<bool> armed;
std::atomic<int> matches;
int skip, times;

__attribute__((constructor)) void arm() {
    // The command's own calls are left alone.
    unsetenv("LD_PRELOAD");
    if (regcomp(&pattern, getenv("FAULT_AT"), REG_EXTENDED | REG_NOSUB) != 0) abort();
    skip = atoi(getenv("FAULT_SKIP"));
    times = atoi(getenv("FAULT_TIMES"));
    armed = true;
}

bool fails(const char* verb, const char* path) {
    char call[PATH_MAX + 16];
    snprintf(call, sizeof call, "%s %s", verb, path);
    if (!armed || regexec(&pattern, call, 0, nullptr, 0) != 0) return false;
    int match = matches++;
    if (match < skip || match >= skip + times) return false;
    fprintf(stderr, "fault at: %s\n", call);
    if (system(getenv("FAULT_COMMAND")) == 0) return false;
    errno = EIO;
    return true;
}

bool fails(const char* verb, int file) {
    char link[32], path[PATH_MAX] = {};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && fails(verb, path);
}

}  // namespace

#define INTERCEPT(result, name, verb, subject, parameters, arguments)                      \
    extern "C" result name parameters {                                                    \
        static auto real = reinterpret_cast<result(*) parameters>(dlsym(RTLD_NEXT, #name)); \
        return fails(verb, subject) ? -1 : real arguments;                                 \
    }

INTERCEPT(int, open64, "open", path, (const char* path, int flags, mode_t mode), (path, flags, mode))
INTERCEPT(int, mkdir, "mkdir", path, (const char* path, mode_t mode), (path, mode))
INTERCEPT(int, rename, "rename", from, (const char* from, const char* to), (from, to))
INTERCEPT(int, unlinkat, "remove", path, (int folder, const char* path, int flags), (folder, path, flags))
INTERCEPT(int, fsync, "sync", file, (int file), (file))
INTERCEPT(ssize_t, write, "write", file, (int file, const void* bytes, size_t size), (file, bytes, size))
INTERCEPT(ssize_t, pread64, "read", file, (int file, void* to, size_t size, off_t at), (file, to, size, at))
INTERCEPT(ssize_t, pwrite64, "write", file, (int file, const void* from, size_t size, off_t at), (file, from, size, at))
