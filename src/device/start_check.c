// Refuses to start on another PyTorch, as after an upgrade of its environment. It is C because it must run before the
// constructors of the C++ in the binary, which already call libtorch. build.rs defines SERIES.

#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int check(struct dl_phdr_info* library, size_t size, void* unused) {
    (void)size, (void)unused;
    const char *path = library->dlpi_name, *name = strrchr(path, '/');
    if (!name || strcmp(name, "/libtorch_cpu.so")) return 0;
    const char* places[] = {"headeronly", "csrc/api/include/torch"};
    int length = name - path, major = -1, minor = -1;
    char text[4096];
    for (int i = 0; i < 2; i++) {
        snprintf(text, sizeof text, "%.*s/../include/torch/%s/version.h", length, path, places[i]);
        FILE* header = fopen(text, "r");
        if (!header) continue;
        while (fgets(text, sizeof text, header)) {
            sscanf(text, "#define TORCH_VERSION_MAJOR %d", &major);
            sscanf(text, "#define TORCH_VERSION_MINOR %d", &minor);
        }
        fclose(header);
    }
    snprintf(text, sizeof text, "%d.%d", major, minor);
    // Libraries that were copied without their headers tell nothing.
    if (minor < 0 || !strcmp(text, SERIES)) return 1;
    fprintf(stderr,
        "meshtune: %.*s holds PyTorch %s, and meshtune needs " SERIES ". Run `pip install 'torch==" SERIES ".*'` in "
        "that environment, or put the lib folder of a PyTorch " SERIES " first in LD_LIBRARY_PATH, or run "
        "`scripts/setup --install` again.\n", length, path, text);
    _exit(2);
}

__attribute__((constructor(101))) static void check_torch(void) { dl_iterate_phdr(check, NULL); }
