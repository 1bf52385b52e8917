// What the CUDA kernels share. It includes nothing, so NVRTC needs no toolkit's headers.
//
// A kernel is a template over its element type T and the N elements that a thread moves at once: 16 bytes' worth, or
// one. Its only parameter is a struct, which a #[repr(C)] struct in the cuda.rs beside it mirrors. Kernels compute in
// fp32 and sum in a fixed order.

using Index = long long;

struct Bf16 { unsigned short bits; };
struct Fp16 { unsigned short bits; };

#define INLINE __device__ __forceinline__

// The tests take these from host.h instead.
#ifdef __CUDACC_RTC__
#define ENTRY(name, Arguments, ...) \
    extern "C" __global__ void __launch_bounds__(256) name(const Arguments arguments) { __VA_ARGS__(arguments); }

INLINE float fast_exp(float x) { return __expf(x); }

INLINE float from_fp16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE unsigned short to_fp16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#endif

#define VARIANTS(kernel, Arguments, type, T)                              \
    ENTRY(kernel##_##type##_vector, Arguments, kernel<T, 16 / sizeof(T)>) \
    ENTRY(kernel##_##type##_scalar, Arguments, kernel<T, 1>)

#define KERNEL(kernel, Arguments)            \
    VARIANTS(kernel, Arguments, fp32, float) \
    VARIANTS(kernel, Arguments, bf16, Bf16)  \
    VARIANTS(kernel, Arguments, fp16, Fp16)

// For a kernel whose buffers are always aligned, or that deals with the others itself.
#define VECTOR_KERNEL(kernel, Arguments)                      \
    ENTRY(kernel##_fp32_vector, Arguments, kernel<float, 4>) \
    ENTRY(kernel##_bf16_vector, Arguments, kernel<Bf16, 8>)  \
    ENTRY(kernel##_fp16_vector, Arguments, kernel<Fp16, 8>)

#define EACH_LANE(lane) _Pragma("unroll") for (int lane = 0; lane < N; ++lane)

INLINE float widen(float x) { return x; }
INLINE float widen(Bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE float widen(Fp16 x) { return from_fp16(x.bits); }

// These round to nearest, and ties to even.
INLINE void narrow(float x, float& result) { result = x; }
INLINE void narrow(float x, Fp16& result) { result.bits = to_fp16(x); }
INLINE void narrow(float x, Bf16& result) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
    const unsigned bits = __float_as_uint(x);
    result.bits = x != x ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
#endif
}

// The elements that a thread moves at once. Its alignment is what makes a copy of it one wide access.
template <typename T, int N>
struct alignas(N == 1 ? sizeof(T) : 16) Pack {
    T lanes[N];
    INLINE T& operator[](int lane) { return lanes[lane]; }
};

template <int N>
using Floats = Pack<float, N>;

// Loads N elements of type T from the index `at`, and converts them to fp32.
template <typename T, int N>
INLINE Floats<N> load(const void* buffer, Index at) {
    Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(buffer) + at);
    Floats<N> values;
    EACH_LANE(i) values[i] = widen(pack[i]);
    return values;
}

// Rounds the values to T and stores them. Returns the rounded values.
template <typename T, int N>
INLINE Floats<N> store(void* buffer, Index at, Floats<N> values) {
    Pack<T, N> pack;
    EACH_LANE(i) narrow(values[i], pack[i]);
    *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(buffer) + at) = pack;
    EACH_LANE(i) values[i] = widen(pack[i]);
    return values;
}

// The next helpers are for Grid::items, in which each thread has N neighbouring elements of a matrix. The last threads
// may lie past its last row.
struct Item { Index row, column; };

template <int N>
INLINE Index own_element() { return (Index(blockIdx.x) * blockDim.x + threadIdx.x) * N; }

template <int N>
INLINE Item own_item(Index width) { return {own_element<N>() / width, own_element<N>() % width}; }

// A matrix that may be some of the columns of a wider one.
struct Strided {
    void* data;
    Index row_stride;
};

template <typename T, int N>
INLINE Floats<N> load(const Strided& matrix, Item item) {
    return load<T, N>(matrix.data, item.row * matrix.row_stride + item.column);
}

template <typename T, int N>
INLINE void store(const Strided& matrix, Item item, Floats<N> values) {
    store<T, N>(matrix.data, item.row * matrix.row_stride + item.column, values);
}

// The next helpers are for a TensorList, whose kernels have only the vector variant.
constexpr Index ELEMENTS_PER_BLOCK = 1 << 14;

// What each entry of the table starts with. Its buffers' addresses follow.
struct Listed { Index first_block, length, is_aligned, flag; };

// The last entry that starts at or before this block.
template <typename Entry>
INLINE Entry own_entry(const Entry* table, Index entries) {
    Index first = 0;
    while (entries > 1) {
        const Index half = entries / 2;
        if (table[first + half].listed.first_block <= blockIdx.x) first += half;
        entries -= half;
    }
    return table[first];
}

// Calls `on_pack` for each of this thread's packs of N elements, and `on_element` for what no pack can hold.
template <int N, typename OnPack, typename OnElement>
INLINE void for_own_elements(const Listed& listed, OnPack on_pack, OnElement on_element) {
    const Index start = (blockIdx.x - listed.first_block) * ELEMENTS_PER_BLOCK;
    const Index end = start + ELEMENTS_PER_BLOCK < listed.length ? start + ELEMENTS_PER_BLOCK : listed.length;
    const Index packed_end = listed.is_aligned ? end - end % N : start;
    for (Index at = start + threadIdx.x * N; at < packed_end; at += blockDim.x * N) on_pack(at);
    for (Index at = packed_end + threadIdx.x; at < end; at += blockDim.x) on_element(at);
}

// A function's value and its derivative, at one point.
struct Point { float value, slope; };

INLINE Point sigmoid(float x) {
    const float value = __fdividef(1, 1 + fast_exp(-x));
    return {value, value * (1 - value)};
}

INLINE Point silu(float x) {
    const float gate = sigmoid(x).value;
    return {x * gate, gate * (1 + x * (1 - gate))};
}

// The rest is for Grid::rows, in which the threads along x share a row. Threads past the last row get no columns, but
// must still take part in each reduction.
INLINE Index own_row() { return Index(blockIdx.x) * blockDim.y + threadIdx.y; }

#define EACH_COLUMN(column, matrix)                                                                   \
    for (Index column = threadIdx.x * N; own_row() < matrix.rows && column < matrix.width; column += blockDim.x * N)

// Combines a value from each thread of a row, and gives all of them the result.
template <typename Combine>
INLINE float reduce_row(float value, Combine combine) {
    for (int distance = 16; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
    }
    const int warps = blockDim.x / 32;
    if (warps == 1) return value;
    __shared__ float warp_results[8];
    float* row_results = warp_results + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) row_results[threadIdx.x / 32] = value;
    __syncthreads();
    value = row_results[0];
    for (int warp = 1; warp < warps; ++warp) value = combine(value, row_results[warp]);
    __syncthreads();
    return value;
}

INLINE float row_sum(float value) {
    return reduce_row(value, [](float a, float b) { return a + b; });
}
