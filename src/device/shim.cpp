// The parts of libtorch that tch does not bind. src/device/shim.rs declares them to Rust.
//
// Only libtorch's device-neutral headers are used, since the others need a CUDA toolkit. A function that can fail
// returns its exception's text, and otherwise null.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CPUAllocator.h>
#include <torch/headeronly/version.h>

#include <cstdint>
#include <string>

namespace {

// Runs body, and returns the text of its exception or null. The text lasts until this thread's next failure.
template <typename Body>
const char* guarded(Body body) {
    thread_local std::string failure;
    try {
        body();
        return nullptr;
    } catch (const c10::Error& error) {
        failure = error.what_without_backtrace();
    } catch (const std::exception& error) {
        failure = error.what();
    }
    return failure.c_str();
}

template <typename Results>
void return_first_four(const Results& from, at::Tensor** to) {
    for (const auto& tensor : {std::get<0>(from), std::get<1>(from), std::get<2>(from), std::get<3>(from)}) {
        *to++ = new at::Tensor(tensor);
    }
}

struct CpuAllocator final : c10::Allocator {
    void* (*take)(size_t);
    c10::DeleterFnPtr release;

    c10::DataPtr allocate(size_t bytes) override {
        void* data = bytes ? take(bytes) : nullptr;
        TORCH_CHECK(data || !bytes, "the host is out of memory: cannot allocate ", bytes, " bytes");
        return {data, data, release, c10::Device(c10::kCPU)};
    }
    c10::DeleterFnPtr raw_deleter() const override { return release; }
    void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" {

// Runs task(context, i) for each i below count, on libtorch's own threads. Each thread takes more tasks when it is
// free, whereas at::parallel_for would give each a fixed range and wait for the slowest.
void meshtune_parallel_for(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    const int threads = at::get_num_threads();
    const int64_t chunk_size = count / (32 * threads) + 1;
#pragma omp parallel for schedule(dynamic, chunk_size) if (count > 1 && threads > 1)
    for (int64_t index = 0; index < count; ++index) task(context, index);
}

void meshtune_set_cpu_allocator(void* (*take)(size_t), c10::DeleterFnPtr release) {
    // It is never deleted, since tensors may outlive any static object.
    auto* allocator = new CpuAllocator;
    allocator->take = take;
    allocator->release = release;
    c10::SetCPUAllocator(allocator, /*priority=*/1);
}

const char* meshtune_torch_version() { return TORCH_VERSION; }

const char* meshtune_set_deterministic(bool on) {
    return guarded([&] {
        at::globalContext().setDeterministicFillUninitializedMemory(false);
        at::globalContext().setDeterministicAlgorithms(on, /*warn_only=*/false);
    });
}

const char* meshtune_keep_matmuls_exact() {
    return guarded([] {
        at::globalContext().setAllowTF32CuBLAS(false);
        at::globalContext().setAllowFP16ReductionCuBLAS(false);
        at::globalContext().setAllowBF16ReductionCuBLAS(false);
    });
}

const char* meshtune_select_gpu(int64_t index) {
    return guarded([&] {
        at::globalContext().lazyInitDevice(at::kCUDA);
        at::accelerator::setDeviceIndex(index);
    });
}

// This does nothing if the user has given the allocator settings of their own.
const char* meshtune_use_expandable_segments() {
    return guarded([] {
        if (c10::CachingAllocator::getAllocatorSettings().empty()) {
            c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
        }
    });
}

const char* meshtune_current_stream(int64_t index, void** stream) {
    return guarded([&] { *stream = at::accelerator::getCurrentStream(index).native_handle(); });
}

const char* meshtune_peak_bytes(int64_t index, uint64_t* bytes) {
    const auto all_pools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return guarded([&] { *bytes = at::accelerator::getDeviceStats(index).allocated_bytes[all_pools].peak; });
}

const char* meshtune_pinned_bytes(int64_t count, at::Tensor** tensor) {
    return guarded([&] { *tensor = new at::Tensor(at::empty({count}, at::dtype(at::kByte).pinned_memory(true))); });
}

// Makes a tensor over existing host memory. The tensor calls release(data) when its last view is gone.
const char* meshtune_adopt_bytes(void* data, int64_t count, void (*release)(void*), at::Tensor** tensor) {
    return guarded([&] { *tensor = new at::Tensor(at::from_blob(data, {count}, release, at::dtype(at::kByte))); });
}

const char* meshtune_start_copy(const at::Tensor* to, const at::Tensor* from) {
    return guarded([&] { to->copy_(*from, /*non_blocking=*/true); });
}

// shim.rs mirrors this struct.
struct AttentionInputs {
    const at::Tensor *query, *key, *value, *cu_seqlens_q, *cu_seqlens_k;
    int64_t max_seqlen_q, max_seqlen_k;
};

const char* meshtune_flash_forward(const AttentionInputs* in, double dropout, double scale, int64_t window_size_left,
                                   at::Tensor** results) {
    return guarded([&] {
        return_first_four(
            at::_flash_attention_forward(*in->query, *in->key, *in->value, *in->cu_seqlens_q, *in->cu_seqlens_k,
                                         in->max_seqlen_q, in->max_seqlen_k, dropout, /*is_causal=*/true,
                                         /*return_debug_mask=*/false, scale, window_size_left, /*window_size_right=*/0),
            results);
    });
}

const char* meshtune_efficient_forward(const AttentionInputs* in, int64_t mask_type, double scale,
                                       at::Tensor** results) {
    return guarded([&] {
        return_first_four(
            at::_efficient_attention_forward(*in->query, *in->key, *in->value, /*bias=*/std::nullopt, *in->cu_seqlens_q,
                                             *in->cu_seqlens_k, in->max_seqlen_q, in->max_seqlen_k, /*dropout_p=*/0.0,
                                             mask_type, /*compute_log_sumexp=*/true, scale),
            results);
    });
}

}  // extern "C"
