// A mock driver: a GPU that computes nothing. When preloaded, it stands in for CUDA's driver and runtime, cuBLAS and
// NCCL, so that the host's side of a GPU run is the real one: meshtune's code, and libtorch's checks and allocators.
//
// Its memory cannot be touched, so a read from the host is a crash, and copies from it give zeros. It refuses calls
// that exceed CUDA's limits. Each operation and each wait is a line in $MOCK_TRACE.<rank>: a verb, a stream and the
// details. The driver has no function newer than CUDA 12.0. These variables configure it:
//
//   MOCK_CAPABILITY                        the compute capability, as in 90
//   MOCK_MEMORY_MIB                        the memory that the GPU claims to have
//   MOCK_MAX_PIN_MIB                       the most host memory that one call can pin
//   MOCK_EVENT_STATUS, MOCK_STREAM_STATUS  what queries of events and streams return
//   MOCK_DRIVER, MOCK_RUNTIME              CUDA versions, as in 12020
//   MOCK_SLICES                            if set, the GPUs are MIG slices of one GPU
//   MOCK_ISOLATED                          if set, no two ranks see the same GPUs
//   MOCK_NETWORK                           the network that NCCL logs that it uses, after a warning
//   MOCK_CONNECT_STATUS                    what ncclCommInitRank returns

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
#include <map>
#include <string>
#include <unordered_map>

namespace {

constexpr size_t MEMORY = 81'559ul << 20;
constexpr size_t CONTEXT_MEMORY = 1ul << 30;
constexpr int PROCESSORS = 132;
constexpr int SHARED_MEMORY = 227 << 10;
constexpr int CUBLAS_INVALID_VALUE = 7;

std::atomic<long> handles{16};
size_t used = CONTEXT_MEMORY;
cudaError_t last_error = cudaSuccess;
thread_local int current_gpu = 0;

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int rank() { return setting("OMPI_COMM_WORLD_RANK", 0); }
// Every rank sees one GPU for each rank of the job, and may use only its own.
int gpu_count() { return setting("OMPI_COMM_WORLD_SIZE", 1); }
int identity(int gpu) { return gpu + (getenv("MOCK_ISOLATED") ? rank() * gpu_count() : 0); }
int capability() { return setting("MOCK_CAPABILITY", 90); }

struct Tables {
    std::unordered_map<const void*, size_t> device_bytes;
    std::map<const void*, size_t> pinned_bytes;
    std::unordered_map<const void*, const char*> kernel_names;
};

// They are made at first use and never destroyed, since other libraries call in before this one's constructors and
// after its destructors.
Tables& tables() {
    static auto* all = new Tables;
    return *all;
}

// Appends a line to the trace, and returns success.
int trace_line(const char* verb, long stream, const char* format = "", ...) {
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

int allocate(const void* handle, size_t bytes) {
    if (current_gpu != rank()) return cudaErrorInvalidDevice;
    if (used + bytes > MEMORY) {
        trace_line("full", -1);
        return cudaErrorMemoryAllocation;
    }
    tables().device_bytes[handle] = bytes;
    used += bytes;
    return trace_line("allocate", -1, "%zu", used - CONTEXT_MEMORY);
}

int deallocate(const void* handle) {
    used -= tables().device_bytes[handle];
    return trace_line("host-waits", -1, "free");
}

int launch(const char* name, dim3 grid, dim3 block, long stream) {
    if (current_gpu != rank()) return last_error = cudaErrorInvalidDevice;
    const unsigned threads = block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65'535 || grid.z > 65'535 || !threads || threads > 1024) {
        return last_error = cudaErrorInvalidConfiguration;
    }
    return trace_line("kernel", stream, "%.160s", name);
}

int gemm(int transpose_a, int transpose_b, int m, int n, int k, int lda, int ldb, int ldc, const void* beta, int type) {
    if (lda < (transpose_a ? k : m) || ldb < (transpose_b ? n : k) || ldc < m) return CUBLAS_INVALID_VALUE;
    return trace_line("gemm", 0, "%d %d %d beta=%g type=%d strides=%d,%d,%d", m, n, k,
                      *static_cast<const float*>(beta), type, lda, ldb, ldc);
}

int device_attribute(int attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability() / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability() % 10;
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return PROCESSORS;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return SHARED_MEMORY;
        default: return 0;
    }
}

bool is_pinned(const void* address) {
    const auto after = tables().pinned_bytes.upper_bound(address);
    if (after == tables().pinned_bytes.begin()) return false;
    const auto [start, bytes] = *std::prev(after);
    return address < static_cast<const char*>(start) + bytes;
}

thread_local struct { dim3 grid, block; size_t shared; long stream; } pushed;

}  // namespace

// Defines a function under its C symbol but another C++ name, so that it need not match the header's parameter types.
#define API(name, ...) int mock_##name(__VA_ARGS__) asm(#name); int mock_##name(__VA_ARGS__)
#define DOES_NOTHING(name) API(name) { return 0; }
#define RETURNS(name, Type, value) API(name, Type* result) { *result = value; return 0; }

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
RETURNS(cuDriverGetVersion, int, setting("MOCK_DRIVER", 13'000))
RETURNS(cuDeviceGetCount, int, gpu_count())
RETURNS(cuDeviceTotalMem_v2, size_t, size_t(setting("MOCK_MEMORY_MIB", MEMORY >> 20)) << 20)
RETURNS(cuDevicePrimaryCtxRetain, long, 1)
RETURNS(cuCtxGetCurrent, long, 1)
RETURNS(cuModuleLoadData, long, 1)
// The header would rename it to the second version, which drivers have only from CUDA 12.8.
#undef cuEventElapsedTime
RETURNS(cuEventElapsedTime, float, 0)
RETURNS(cuEventCreate, long, ++handles)
RETURNS(cuStreamCreateWithPriority, long, ++handles)
API(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) {
    *flags = 0;
    *active = 1;
    return 0;
}
API(cuDeviceGetName, char* name) {
    strcpy(name, "mock GPU");
    return 0;
}
API(cuDeviceGet, int* gpu, int index) {
    *gpu = index;
    return 0;
}
API(cuDeviceGetUuid_v2, char* uuid, int gpu) {
    memset(uuid, identity(gpu), 16);
    return 0;
}
API(cuDeviceGetPCIBusId, char* text, int size, int gpu) {
    snprintf(text, size, "0000:%02x:00.0", getenv("MOCK_SLICES") ? 0 : identity(gpu));
    return 0;
}
API(cuDeviceGetAttribute, int* value, int attribute) {
    *value = device_attribute(attribute);
    return 0;
}
API(cuModuleGetFunction, char** function, long, const char* name) {
    *function = strdup(name);
    return 0;
}
API(cuLaunchKernel, const char* name, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
    unsigned, long stream) {
    return launch(name, {gx, gy, gz}, {bx, by, bz}, stream);
}
// The grouped product describes its operands with this.
API(cuTensorMapEncodeTiled, void*, int, unsigned dimensions, void* data, const size_t*, const size_t* strides) {
    for (unsigned index = 0; index + 1 < dimensions; index++) {
        if (strides[index] % 16) return CUDA_ERROR_INVALID_VALUE;
    }
    return reinterpret_cast<size_t>(data) % 16 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
API(cuEventQuery) { return setting("MOCK_EVENT_STATUS", CUDA_SUCCESS); }
API(cuStreamQuery) { return setting("MOCK_STREAM_STATUS", CUDA_SUCCESS); }
API(cuGetErrorName, int, const char** text) {
    *text = "CUDA_ERROR";
    return 0;
}
API(cuGetErrorString, int, const char** text) {
    *text = "the mock driver's error";
    return 0;
}
API(cuMemGetAllocationGranularity, size_t* bytes) {
    *bytes = 2 << 20;
    return 0;
}
API(cuMemAddressReserve, void** start, size_t bytes) {
    *start = reserve(bytes);
    return 0;
}
API(cuMemCreate, long* handle, size_t bytes, const CUmemAllocationProp* wanted) {
    if (wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
    *handle = ++handles;
    return allocate(reinterpret_cast<void*>(*handle), bytes);
}
API(cuMemRelease, void* handle) { return deallocate(handle); }
API(cuEventRecord, long event, long stream) { return trace_line("record", stream, "%ld", event); }
API(cuStreamWaitEvent, long stream, long event) { return trace_line("wait", stream, "%ld", event); }
API(cuEventSynchronize, long event) { return trace_line("host-waits", -1, "event %ld", event); }
API(cuStreamSynchronize, long stream) { return trace_line("host-waits", stream, "stream"); }
API(cuCtxSynchronize) { return trace_line("host-waits", -1, "device"); }
API(cuMemcpyDtoHAsync_v2, void* to, size_t, size_t bytes, long stream) {
    if (!is_pinned(to)) return CUDA_ERROR_INVALID_VALUE;
    // Only a later copy reads this memory. Left untouched, it costs nothing, however much a run offloads.
    return trace_line("offload", stream, "%zu", bytes);
}
API(cuMemcpyHtoDAsync_v2, size_t, const void* from, size_t bytes, long stream) {
    return is_pinned(from) ? trace_line("fetch", stream, "%zu", bytes) : CUDA_ERROR_INVALID_VALUE;
}
API(cuMemHostAlloc, void** data, size_t bytes) {
    if (bytes >> 20 > size_t(setting("MOCK_MAX_PIN_MIB", INT32_MAX))) return cudaErrorMemoryAllocation;
    *data = aligned_alloc(4096, (bytes / 4096 + 1) * 4096);
    tables().pinned_bytes[*data] = bytes;
    return trace_line("pin", -1, "%zu", bytes);
}
API(cuMemFreeHost, void* data) {
    tables().pinned_bytes.erase(data);
    free(data);
    return 0;
}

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
RETURNS(cudaGetDevice, int, current_gpu)
RETURNS(cudaGetDeviceCount, int, gpu_count())
RETURNS(cudaDriverGetVersion, int, setting("MOCK_DRIVER", 13'000))
RETURNS(cudaRuntimeGetVersion, int, setting("MOCK_RUNTIME", 13'000))
RETURNS(cudaEventCreateWithFlags, long, ++handles)
RETURNS(cudaStreamCreateWithPriority, long, ++handles)
RETURNS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
API(cudaSetDevice, int gpu) {
    current_gpu = gpu;
    return 0;
}
API(cudaPeekAtLastError) { return last_error; }
API(cudaGetLastError) {
    const int error = last_error;
    last_error = cudaSuccess;
    return error;
}
API(cudaDeviceGetStreamPriorityRange, int* lowest, int* highest) {
    *lowest = 0;
    *highest = -5;
    return 0;
}
API(cudaDeviceGetAttribute, int* value, int attribute) { return mock_cuDeviceGetAttribute(value, attribute); }
API(cudaStreamIsCapturing, long, int* status) {
    *status = 0;
    return 0;
}
API(cudaStreamGetCaptureInfo, long, int* status) {
    *status = 0;
    return 0;
}
API(cudaFuncGetAttributes, cudaFuncAttributes* attributes) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->ptxVersion = attributes->binaryVersion = capability();
    return 0;
}
API(cudaGetDeviceProperties, cudaDeviceProp* gpu) {
    *gpu = {};
    gpu->major = capability() / 10;
    gpu->minor = capability() % 10;
    gpu->totalGlobalMem = MEMORY;
    gpu->multiProcessorCount = PROCESSORS;
    gpu->warpSize = 32;
    gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = 1024;
    gpu->maxThreadsDim[2] = 64;
    gpu->maxThreadsPerMultiProcessor = 2048;
    gpu->regsPerMultiprocessor = gpu->regsPerBlock = 65'536;
    gpu->maxGridSize[0] = 0x7fff'ffff;
    gpu->maxGridSize[1] = gpu->maxGridSize[2] = 65'535;
    gpu->sharedMemPerBlock = 48 << 10;
    gpu->sharedMemPerBlockOptin = gpu->sharedMemPerMultiprocessor = SHARED_MEMORY;
    return 0;
}
API(__cudaRegisterFunction, void*, const void* function, char*, const char* name) {
    tables().kernel_names[function] = name;
    return 0;
}
API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, long stream) {
    pushed = {grid, block, shared, stream};
    return 0;
}
API(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, long* stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared = pushed.shared;
    *stream = pushed.stream;
    return 0;
}
API(__cudaGetKernel, const char** name, const void* function) {
    *name = tables().kernel_names.at(function);
    return 0;
}
API(__cudaLaunchKernel, const char* name, dim3 grid, dim3 block, void**, size_t, long stream) {
    return launch(name, grid, block, stream);
}
API(cudaLaunchKernelExC, const cudaLaunchConfig_t* config, const void* function) {
    const long stream = reinterpret_cast<long>(config->stream);
    return launch(tables().kernel_names.at(function), config->gridDim, config->blockDim, stream);
}
API(cudaMemGetInfo, size_t* available, size_t* total) {
    *available = MEMORY - used;
    *total = MEMORY;
    return 0;
}
API(cudaMalloc, void** data, size_t bytes) {
    *data = reserve(bytes);
    return allocate(*data, bytes);
}
API(cudaFree, void* data) { return deallocate(data); }
// libtorch insists on finding many functions that it does not go on to call.
API(cudaGetDriverEntryPointByVersion, const char* name, void** function, unsigned, long, int* missing) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = reinterpret_cast<void*>(abort);
    *missing = 0;
    return 0;
}
API(cudaHostAlloc, void** data, size_t bytes) { return mock_cuMemHostAlloc(data, bytes); }
API(cudaFreeHost, void* data) { return mock_cuMemFreeHost(data); }
API(cudaPointerGetAttributes, cudaPointerAttributes* attributes, const void* address) {
    *attributes = {};
    attributes->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    return 0;
}
API(cudaMemsetAsync, void*, int, size_t bytes, long stream) { return trace_line("fill", stream, "%zu", bytes); }
API(cudaMemcpyAsync, void* to, const void* from, size_t bytes, int kind, long stream) {
    if (kind == cudaMemcpyDeviceToDevice) return trace_line("copy", stream, "%zu", bytes);
    const bool down = kind == cudaMemcpyDeviceToHost;
    if (down) memset(to, 0, bytes);
    if (!is_pinned(down ? to : from)) trace_line("host-waits", stream, "pageable");
    return trace_line(down ? "download" : "upload", stream, "%zu", bytes);
}
API(cudaStreamSynchronize, long stream) { return mock_cuStreamSynchronize(stream); }
API(cudaDeviceSynchronize) { return mock_cuCtxSynchronize(); }

// cuBLAS, which libtorch puts on the compute stream.
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetMathMode)
RETURNS(cublasCreate_v2, long, ++handles)
API(cublasGetMathMode, long, int* mode) {
    *mode = 0;
    return 0;
}
API(cublasGemmEx, long, int transpose_a, int transpose_b, int m, int n, int k, void*, void*, int, int lda,
    void*, int, int ldb, void* beta, void*, int type, int ldc) {
    return gemm(transpose_a, transpose_b, m, n, k, lda, ldb, ldc, beta, type);
}
API(cublasSgemm_v2, long, int transpose_a, int transpose_b, int m, int n, int k, void*, void*, int lda, void*, int ldb,
    void* beta, void*, int ldc) {
    return gemm(transpose_a, transpose_b, m, n, k, lda, ldb, ldc, beta, 0);
}
API(cublasDgemm_v2) { return trace_line("gemm", 0, "fp64"); }
API(cublasSgemmStridedBatched) { return trace_line("gemm", 0, "batched"); }
API(cublasLtMatmul) { return trace_line("gemm", 0, "with bias"); }
API(cublasLtMatmulAlgoGetHeuristic, long, long, long, long, long, long, long, int, void*, int* found) {
    *found = 1;
    return 0;
}

// NCCL.
DOES_NOTHING(ncclGetUniqueId)
DOES_NOTHING(ncclGroupStart)
DOES_NOTHING(ncclGroupEnd)
API(ncclCommInitRank, long* communicator) {
    const char* level = getenv("NCCL_DEBUG");
    const char* file = getenv("NCCL_DEBUG_FILE");
    const char* network = getenv("MOCK_NETWORK");
    if (network && level && !strcmp(level, "INFO")) {
        FILE* log = file ? fopen(file, "w") : stdout;
        fprintf(log, "\nhost:1:1 [0] net.cc:1 NCCL WARN no adapter\n");
        fprintf(log, "host:1:1 [0] NCCL INFO Using network %s\n", network);
        fflush(log);
    }
    *communicator = ++handles;
    return setting("MOCK_CONNECT_STATUS", 0);
}
API(ncclCommGetAsyncError, long, int* state) {
    *state = 0;
    return 0;
}
// The bytes of ncclFloat16, ncclFloat32, ncclFloat64 and ncclBfloat16, which are the types 6 to 9.
int bytes_of(int type) { return type == 7 ? 4 : type == 8 ? 8 : 2; }
API(ncclAllReduce, void*, void*, size_t count, int type, int, long, long stream) {
    return trace_line("all-reduce", stream, "%zu of %d", count, bytes_of(type));
}
API(ncclReduceScatter, void*, void*, size_t count, int type, int, long, long stream) {
    return trace_line("reduce-scatter", stream, "%zu of %d", count, bytes_of(type));
}
API(ncclAllGather, void*, void*, size_t count, int, long, long stream) {
    return trace_line("all-gather", stream, "%zu", count);
}
API(ncclSend, void*, size_t count, int, int peer, long, long stream) {
    return trace_line("send", stream, "%zu to %d", count, peer);
}
API(ncclRecv, void*, size_t count, int, int peer, long, long stream) {
    return trace_line("receive", stream, "%zu from %d", count, peer);
}
