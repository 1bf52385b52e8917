// For tests only: this emulates enough of CUDA to run the kernels' source on the host.
//
// Each thread of a block is a fiber. A warp runs as far as it can before the next one starts, so a missing barrier
// gives a wrong result, and threads that disagree about a barrier or a shuffle are reported.

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#define __device__
#define __forceinline__ inline
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim;

namespace host {

constexpr unsigned THREADS = 256, WARP = 32;

enum class Stop { Shuffle, Barrier, End };

struct Entry {
    void (*run)(const void*);
    size_t argument_bytes;
};

struct Fiber {
    ucontext_t context;
    Stop stop;
    // The value that this thread gives to the next shuffle, and the value that it gave to the last one.
    float offered, published;
    char stack[1 << 15];
};

static std::map<std::string, Entry> entries;
static Fiber fibers[THREADS];
static ucontext_t scheduler;
static unsigned running;
static const Entry* kernel;
static const void* kernel_arguments;

static void pause(Stop stop) {
    fibers[running].stop = stop;
    swapcontext(&fibers[running].context, &scheduler);
}

static void thread_main() {
    kernel->run(kernel_arguments);
    pause(Stop::End);
}

static bool agree(const Fiber* first, unsigned count) {
    return std::all_of(first, first + count, [&](const Fiber& fiber) { return fiber.stop == first->stop; });
}

// Runs a warp to its next barrier or its end.
static bool run_warp(unsigned first) {
    do {
        for (running = first; running < first + WARP; ++running) {
            threadIdx = {running % blockDim.x, running / blockDim.x};
            swapcontext(&scheduler, &fibers[running].context);
        }
        if (!agree(fibers + first, WARP)) return false;
        for (unsigned lane = first; lane < first + WARP; ++lane) fibers[lane].published = fibers[lane].offered;
    } while (fibers[first].stop == Stop::Shuffle);
    return true;
}

static bool run_block() {
    for (Fiber& fiber : fibers) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
        makecontext(&fiber.context, thread_main, 0);
    }
    do {
        for (unsigned first = 0; first < THREADS; first += WARP) {
            if (!run_warp(first)) return false;
        }
        if (!agree(fibers, THREADS)) return false;
    } while (fibers[0].stop == Stop::Barrier);
    return true;
}

}  // namespace host

// Returns what went wrong, or null.
extern "C" const char* host_launch(const char* name, unsigned blocks, unsigned threads_x, unsigned threads_y,
                                   const void* arguments, size_t argument_bytes) {
    static std::mutex one_at_a_time;
    const std::lock_guard<std::mutex> lock(one_at_a_time);
    if (!host::entries.count(name)) return "there is no such kernel";
    host::kernel = &host::entries[name];
    host::kernel_arguments = arguments;
    if (host::kernel->argument_bytes != argument_bytes) return "the Rust and the C++ struct differ in size";
    if (blocks == 0 || threads_x * threads_y != host::THREADS || threads_x % host::WARP) return "the grid is not valid";
    blockDim = {threads_x, threads_y};
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        if (!host::run_block()) return "threads disagree about a barrier or a shuffle";
    }
    return nullptr;
}

// Returns the name of the kernel with this index, or null past the last.
extern "C" const char* host_kernel(size_t index) {
    return index < host::entries.size() ? std::next(host::entries.begin(), index)->first.c_str() : nullptr;
}

#define ENTRY(name, Arguments, ...)                                                                      \
    static void name(const void* arguments) { __VA_ARGS__(*static_cast<const Arguments*>(arguments)); } \
    static const bool name##_listed = host::entries.insert({#name, {name, sizeof(Arguments)}}).second;

static void __syncthreads() { host::pause(host::Stop::Barrier); }

static float __shfl_xor_sync(unsigned, float value, int distance) {
    host::fibers[host::running].offered = value;
    host::pause(host::Stop::Shuffle);
    return host::fibers[host::running ^ distance].published;
}

template <typename To, typename From>
static To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

static float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
static unsigned __float_as_uint(float x) { return bit_cast<unsigned>(x); }
static float __fdividef(float a, float b) { return a / b; }
static float fast_exp(float x) { return expf(x); }

static float from_fp16(unsigned short bits) {
    const int exponent = (bits >> 10) & 31, fraction = bits & 1023;
    const float finite = exponent == 0 ? ldexpf(fraction, -24) : ldexpf(1024 + fraction, exponent - 25);
    return (exponent < 31 ? finite : fraction ? NAN : INFINITY) * (bits >> 15 ? -1 : 1);
}

static unsigned short to_fp16(float x) {
    const int sign = signbit(x) ? 0x8000 : 0;
    if (!(fabsf(x) < 65520)) return sign | (x != x ? 0x7e00 : 0x7c00);
    const int exponent = std::max(ilogbf(x), -14);
    return sign | (((exponent + 14) << 10) + int(rintf(ldexpf(fabsf(x), 10 - exponent))));
}
