// Refuses to start on a PyTorch release other than the one that the binary was built for, as happens after an upgrade
// of its environment. This is C because it must run before the binary's C++ constructors, which already call libtorch.
// build.rs defines SERIES.

#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int check(struct dl_phdr_info* library, size_t size, void* unused) {
    (void)size, (void)unused;
    const char* path = library->dlpi_name;
    const char* name = strrchr(path, '/');
    if (!name || strcmp(name, "/libtorch_cpu.so")) return 0;
    const char* header_folders[] = {"headeronly", "csrc/api/include/torch"};
    int length = name - path;
    int major = -1, minor = -1;
    char text[4096];
    for (int i = 0; i < 2; i++) {
        snprintf(text, sizeof text, "%.*s/../include/torch/%s/version.h", length, path, header_folders[i]);
        FILE* header = fopen(text, "r");
        if (!header) continue;
        while (fgets(text, sizeof text, header)) {
            sscanf(text, "#define TORCH_VERSION_MAJOR %d", &major);
            sscanf(text, "#define TORCH_VERSION_MINOR %d", &minor);
        }
        fclose(header);
    }
    snprintf(text, sizeof text, "%d.%d", major, minor);
    // If the libraries were copied without their headers, the release is unknown and is accepted.
    if (minor < 0 || !strcmp(text, SERIES)) return 1;
    fprintf(stderr,
        "meshtune: %.*s holds PyTorch %s, and meshtune needs " SERIES ". Run `pip install 'torch==" SERIES ".*'` in "
        "that environment, or put the lib folder of a PyTorch " SERIES " first in LD_LIBRARY_PATH, or run "
        "`scripts/setup --install` again.\n", length, path, text);
    _exit(2);
}

__attribute__((constructor(101))) static void check_torch(void) { dl_iterate_phdr(check, NULL); }
