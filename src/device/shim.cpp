// The parts of libtorch that tch does not bind. src/device/shim.rs declares them to Rust.

#include <ATen/Parallel.h>

#include <cstdint>

extern "C" {

// Runs task(context, i) for each i below count, on libtorch's own threads.
void meshtune_parallel_for(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) task(context, index);
    });
}

}  // extern "C"
