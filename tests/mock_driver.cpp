// A card that computes nothing. Preloaded, it answers for CUDA's driver and runtime, cuBLAS and NCCL, so that the
// host's side of a GPU run is the real one: meshtune's, libtorch's checks and its allocators'.
//
// Its memory cannot be touched, so a read from the host is a crash, and copies from it give zeros. It refuses what
// CUDA's limits do. Each piece of work, and each wait, is a line in $MOCK_TRACE.<rank>: a verb, a stream, the details.
// $MOCK_CAPABILITY is the card's, as in 90, and $MOCK_MEMORY_MIB the size that it claims.
// $MOCK_EVENT_STATUS and $MOCK_STREAM_STATUS are what queries answer.
// $MOCK_DRIVER and $MOCK_RUNTIME are CUDA versions, as in 12020. The driver has no function newer than CUDA 12.0.
// With $MOCK_SLICES set the GPUs are MIG slices of one, and with $MOCK_ISOLATED each rank sees other GPUs than the rest.
// $MOCK_NETWORK is the network that NCCL says it uses, after a warning, and $MOCK_CONNECT_STATUS how connecting ends.

// The wheel lacks crt/host_defines.h, which would define these. An empty file stands in for it.
#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI

#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_map>

namespace {

constexpr size_t MEMORY = 81'559ul << 20, CONTEXT_MEMORY = 1ul << 30;
constexpr int PROCESSORS = 132, SHARED_MEMORY = 227 << 10;

std::atomic<long> handles{16};
size_t used = CONTEXT_MEMORY;
cudaError_t last_error = cudaSuccess;
thread_local int current_card = 0;

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int rank() { return setting("OMPI_COMM_WORLD_RANK", 0); }
// Every rank sees a card for each, and may use only its own.
int cards() { return setting("OMPI_COMM_WORLD_SIZE", 1); }
int identity(int card) { return card + (getenv("MOCK_ISOLATED") ? rank() * cards() : 0); }
int capability() { return setting("MOCK_CAPABILITY", 90); }

// Never destroyed: libraries call in before and after this one's own constructors and destructors.
template <typename Value, int Which = 0>
auto& table() {
    static auto* entries = new std::unordered_map<const void*, Value>;
    return *entries;
}

int note(const char* verb, long stream, const char* format = "", ...) {
    static FILE* trace = fopen((getenv("MOCK_TRACE") + ("." + std::to_string(rank()))).c_str(), "w");
    va_list details;
    va_start(details, format);
    fprintf(trace, "%s %ld ", verb, stream);
    vfprintf(trace, format, details);
    fputc('\n', trace);
    va_end(details);
    return 0;
}

void* reserve(size_t bytes) { return mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

int take(const void* handle, size_t bytes) {
    if (current_card != rank()) return cudaErrorInvalidDevice;
    if (used + bytes > MEMORY) return note("full", -1), cudaErrorMemoryAllocation;
    return used += table<size_t>()[handle] = bytes, note("allocate", -1, "%zu", used - CONTEXT_MEMORY);
}

int give_back(const void* handle) { return used -= table<size_t>()[handle], note("host-waits", -1, "free"); }

int launch(const char* name, dim3 grid, dim3 block, long stream) {
    if (current_card != rank()) return last_error = cudaErrorInvalidDevice;
    const unsigned threads = block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65'535 || grid.z > 65'535 || !threads || threads > 1024) {
        return last_error = cudaErrorInvalidConfiguration;
    }
    return note("kernel", stream, "%.160s", name);
}

int multiply(int turn_a, int turn_b, int m, int n, int k, int lda, int ldb, int ldc, const void* beta, int type) {
    if (lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m) return 7;
    return note("gemm", 0, "%d %d %d beta=%g type=%d", m, n, k, *static_cast<const float*>(beta), type);
}

bool is_pinned(const void* address) {
    for (auto [start, bytes] : table<size_t, 1>()) {
        if (start <= address && address < static_cast<const char*>(start) + bytes) return true;
    }
    return false;
}

thread_local struct { dim3 grid, block; size_t shared; long stream; } pushed;

}  // namespace

// C names without the headers' declarations, whose types would only be in the way.
#define API(name, ...) int dry_##name(__VA_ARGS__) asm(#name); int dry_##name(__VA_ARGS__)
#define DOES_NOTHING(name) API(name) { return 0; }
#define GIVES(name, Type, value) API(name, Type* result) { return *result = value, 0; }

// The driver.
// NVRTC asks for this, to cache its results in the driver.
API(cuGetExportTable) { return CUDA_ERROR_NOT_SUPPORTED; }
DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuEventDestroy_v2)
DOES_NOTHING(cuStreamDestroy_v2)
DOES_NOTHING(cuDevicePrimaryCtxRelease_v2)
DOES_NOTHING(cuMemMap)
DOES_NOTHING(cuMemUnmap)
DOES_NOTHING(cuMemSetAccess)
DOES_NOTHING(cuMemAddressFree)
GIVES(cuDriverGetVersion, int, setting("MOCK_DRIVER", 13'000))
GIVES(cuDeviceGetCount, int, cards())
GIVES(cuDeviceTotalMem_v2, size_t, size_t(setting("MOCK_MEMORY_MIB", MEMORY >> 20)) << 20)
GIVES(cuDevicePrimaryCtxRetain, long, 1)
GIVES(cuCtxGetCurrent, long, 1)
GIVES(cuModuleLoadData, long, 1)
// The header would rename it to the second version, which drivers have only from CUDA 12.8.
#undef cuEventElapsedTime
GIVES(cuEventElapsedTime, float, 0)
GIVES(cuEventCreate, long, ++handles)
GIVES(cuStreamCreateWithPriority, long, ++handles)
API(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
API(cuDeviceGetName, char* name) { return strcpy(name, "dry card"), 0; }
API(cuDeviceGet, int* card, int index) { return *card = index, 0; }
API(cuDeviceGetUuid_v2, char* uuid, int card) { return memset(uuid, identity(card), 16), 0; }
API(cuDeviceGetPCIBusId, char* text, int size, int card) {
    return snprintf(text, size, "0000:%02x:00.0", getenv("MOCK_SLICES") ? 0 : identity(card)), 0;
}
API(cuDeviceGetAttribute, int* value, int attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = capability() / 10, 0;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = capability() % 10, 0;
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return *value = 1, 0;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = PROCESSORS, 0;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = SHARED_MEMORY, 0;
        default: return *value = 0, 0;
    }
}
API(cuModuleGetFunction, char** function, long, const char* name) { return *function = strdup(name), 0; }
API(cuLaunchKernel, const char* name, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
    unsigned, long stream) {
    return launch(name, {gx, gy, gz}, {bx, by, bz}, stream);
}
API(cuEventQuery) { return setting("MOCK_EVENT_STATUS", CUDA_SUCCESS); }
API(cuStreamQuery) { return setting("MOCK_STREAM_STATUS", CUDA_SUCCESS); }
API(cuGetErrorName, int, const char** text) { return *text = "CUDA_ERROR", 0; }
API(cuGetErrorString, int, const char** text) { return *text = "the dry card's error", 0; }
API(cuMemGetAllocationGranularity, size_t* bytes) { return *bytes = 2 << 20, 0; }
API(cuMemAddressReserve, void** start, size_t bytes) { return *start = reserve(bytes), 0; }
API(cuMemCreate, long* handle, size_t bytes, const CUmemAllocationProp* wanted) {
    if (wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
    return *handle = ++handles, take(reinterpret_cast<void*>(*handle), bytes);
}
API(cuMemRelease, void* handle) { return give_back(handle); }
API(cuEventRecord, long event, long stream) { return note("record", stream, "%ld", event); }
API(cuStreamWaitEvent, long stream, long event) { return note("wait", stream, "%ld", event); }
API(cuEventSynchronize, long event) { return note("host-waits", -1, "event %ld", event); }
API(cuStreamSynchronize, long stream) { return note("host-waits", stream, "stream"); }
API(cuCtxSynchronize) { return note("host-waits", -1, "device"); }
API(cuMemHostAlloc, void** data, size_t bytes) {
    *data = aligned_alloc(4096, (bytes / 4096 + 1) * 4096);
    return table<size_t, 1>()[*data] = bytes, note("pin", -1, "%zu", bytes);
}
API(cuMemFreeHost, void* data) { return table<size_t, 1>().erase(data), free(data), 0; }

// The runtime.
DOES_NOTHING(__cudaRegisterFatBinary)
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
GIVES(cudaGetDevice, int, current_card)
GIVES(cudaGetDeviceCount, int, cards())
GIVES(cudaDriverGetVersion, int, setting("MOCK_DRIVER", 13'000))
GIVES(cudaRuntimeGetVersion, int, setting("MOCK_RUNTIME", 13'000))
GIVES(cudaEventCreateWithFlags, long, ++handles)
GIVES(cudaStreamCreateWithPriority, long, ++handles)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
API(cudaSetDevice, int card) { return current_card = card, 0; }
API(cudaPeekAtLastError) { return last_error; }
API(cudaGetLastError) { const int error = last_error; return last_error = cudaSuccess, error; }
API(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
API(cudaDeviceGetAttribute, int* value, int attribute) { return dry_cuDeviceGetAttribute(value, attribute); }
API(cudaStreamIsCapturing, long, int* status) { return *status = 0, 0; }
API(cudaStreamGetCaptureInfo, long, int* status) { return *status = 0, 0; }
API(cudaFuncGetAttributes, cudaFuncAttributes* attributes) {
    *attributes = {};
    return attributes->maxThreadsPerBlock = 1024, attributes->ptxVersion = attributes->binaryVersion = capability(), 0;
}
API(cudaGetDeviceProperties, cudaDeviceProp* card) {
    *card = {};
    card->major = capability() / 10, card->minor = capability() % 10;
    card->totalGlobalMem = MEMORY, card->multiProcessorCount = PROCESSORS, card->warpSize = 32;
    card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024, card->maxThreadsDim[2] = 64;
    card->maxThreadsPerMultiProcessor = 2048, card->regsPerMultiprocessor = card->regsPerBlock = 65'536;
    card->maxGridSize[0] = 0x7fff'ffff, card->maxGridSize[1] = card->maxGridSize[2] = 65'535;
    card->sharedMemPerBlock = 48 << 10;
    card->sharedMemPerBlockOptin = card->sharedMemPerMultiprocessor = SHARED_MEMORY;
    return 0;
}
API(__cudaRegisterFunction, void*, const void* function, char*, const char* name) {
    return table<const char*>()[function] = name, 0;
}
API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, long stream) {
    return pushed = {grid, block, shared, stream}, 0;
}
API(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, long* stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, 0;
}
API(__cudaGetKernel, const char** name, const void* function) { return *name = table<const char*>().at(function), 0; }
API(__cudaLaunchKernel, const char* name, dim3 grid, dim3 block, void**, size_t, long stream) {
    return launch(name, grid, block, stream);
}
API(cudaMemGetInfo, size_t* available, size_t* total) { return *available = MEMORY - used, *total = MEMORY, 0; }
API(cudaMalloc, void** data, size_t bytes) { return *data = reserve(bytes), take(*data, bytes); }
API(cudaFree, void* data) { return give_back(data); }
// libtorch insists on finding many functions that it does not go on to call.
API(cudaGetDriverEntryPointByVersion, const char* name, void** function, unsigned, long, int* missing) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = reinterpret_cast<void*>(abort);
    return *missing = 0, 0;
}
API(cudaHostAlloc, void** data, size_t bytes) { return dry_cuMemHostAlloc(data, bytes); }
API(cudaFreeHost, void* data) { return dry_cuMemFreeHost(data); }
API(cudaPointerGetAttributes, cudaPointerAttributes* attributes, const void* address) {
    return *attributes = {}, attributes->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered, 0;
}
API(cudaMemsetAsync, void*, int, size_t bytes, long stream) { return note("fill", stream, "%zu", bytes); }
API(cudaMemcpyAsync, void* to, const void* from, size_t bytes, int kind, long stream) {
    if (kind == cudaMemcpyDeviceToDevice) return note("copy", stream, "%zu", bytes);
    const bool down = kind == cudaMemcpyDeviceToHost;
    if (down) memset(to, 0, bytes);
    if (!is_pinned(down ? to : from)) note("host-waits", stream, "pageable");
    return note(down ? "download" : "upload", stream, "%zu", bytes);
}
API(cudaStreamSynchronize, long stream) { return dry_cuStreamSynchronize(stream); }
API(cudaDeviceSynchronize) { return dry_cuCtxSynchronize(); }

// cuBLAS, which libtorch puts on the compute stream.
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetMathMode)
GIVES(cublasCreate_v2, long, ++handles)
API(cublasGetMathMode, long, int* mode) { return *mode = 0, 0; }
API(cublasGemmEx, long, int turn_a, int turn_b, int m, int n, int k, void*, void*, int, int lda, void*, int, int ldb,
    void* beta, void*, int type, int ldc) {
    return multiply(turn_a, turn_b, m, n, k, lda, ldb, ldc, beta, type);
}
API(cublasSgemm_v2, long, int turn_a, int turn_b, int m, int n, int k, void*, void*, int lda, void*, int ldb,
    void* beta, void*, int ldc) {
    return multiply(turn_a, turn_b, m, n, k, lda, ldb, ldc, beta, 0);
}
API(cublasDgemm_v2) { return note("gemm", 0, "fp64"); }
API(cublasSgemmStridedBatched) { return note("gemm", 0, "batched"); }
API(cublasLtMatmul) { return note("gemm", 0, "with bias"); }
API(cublasLtMatmulAlgoGetHeuristic, long, long, long, long, long, long, long, int, void*, int* found) {
    return *found = 1, 0;
}

// NCCL.
DOES_NOTHING(ncclGetUniqueId)
DOES_NOTHING(ncclGroupStart)
DOES_NOTHING(ncclGroupEnd)
API(ncclCommInitRank, long* communicator) {
    const char *level = getenv("NCCL_DEBUG"), *file = getenv("NCCL_DEBUG_FILE"), *network = getenv("MOCK_NETWORK");
    if (network && level && !strcmp(level, "INFO")) {
        FILE* log = file ? fopen(file, "w") : stdout;
        fprintf(log, "\nhost:1:1 [0] net.cc:1 NCCL WARN no adapter\n");
        fprintf(log, "host:1:1 [0] NCCL INFO Using network %s\n", network);
        fflush(log);
    }
    return *communicator = ++handles, setting("MOCK_CONNECT_STATUS", 0);
}
API(ncclCommGetAsyncError, long, int* state) { return *state = 0, 0; }
API(ncclAllReduce, void*, void*, size_t count, int, int, long, long stream) {
    return note("all-reduce", stream, "%zu", count);
}
API(ncclReduceScatter, void*, void*, size_t count, int, int, long, long stream) {
    return note("reduce-scatter", stream, "%zu", count);
}
API(ncclAllGather, void*, void*, size_t count, int, long, long stream) {
    return note("all-gather", stream, "%zu", count);
}
API(ncclSend, void*, size_t count, int, int, long, long stream) { return note("send", stream, "%zu", count); }
API(ncclRecv, void*, size_t count, int, int, long, long stream) { return note("receive", stream, "%zu", count); }
