// The constants of chunks.rs and cuda.rs.
constexpr int CHUNK = 64, MAX_KEY_DIM = 256, COLUMNS_PER_BLOCK = 32;
constexpr int WARPS_PER_BLOCK = 8;

struct DeltaInvert {
    const float* lower;  // [matrices, CHUNK, CHUNK]
    float* inverse;
    Index matrices;
};

// Forward substitution, with a thread for each column of each inverse. A thread reads back only what it wrote.
INLINE void delta_invert(const DeltaInvert& a) {
    const auto [matrix, column] = own_item<1>(CHUNK);
    if (matrix >= a.matrices) return;
    const float* lower = a.lower + matrix * CHUNK * CHUNK;
    float* own_column = a.inverse + matrix * CHUNK * CHUNK + column;
    for (int row = 0; row < CHUNK; ++row) {
        float value = row == column ? 1 : 0;
        for (int earlier = 0; earlier < row; ++earlier) {
            value -= lower[row * CHUNK + earlier] * own_column[earlier * CHUNK];
        }
        own_column[row * CHUNK] = value;
    }
}
ENTRY(delta_invert_fp32_scalar, DeltaInvert, delta_invert)

// See `Walk` in cuda.rs.
struct DeltaWalk {
    const float *readers, *writers;  // [heads, chunks, CHUNK, key_dim]
    const float* decays;             // [heads, chunks]
    float* values;                   // [heads, chunks, CHUNK, value_dim]
    float* states;                   // [heads, chunks, key_dim, value_dim]
    float* carried;                  // [segments, heads, key_dim, value_dim]
    const Index* starts;
    Index first_segment, heads, chunks, key_dim, value_dim;
    bool is_backward;
};

// A block takes some columns of one head's state through one segment. Each thread of a warp has a column. The warps
// divide the chunk's tokens while they read the state, and the state's rows while they write it.
template <typename T, int N>
INLINE void delta_walk(const DeltaWalk& a) {
    constexpr int TOKENS_PER_WARP = CHUNK / WARPS_PER_BLOCK;
    __shared__ float state[MAX_KEY_DIM][COLUMNS_PER_BLOCK];
    __shared__ float written[CHUNK][COLUMNS_PER_BLOCK];
    const int lane = threadIdx.x % COLUMNS_PER_BLOCK, warp = threadIdx.x / COLUMNS_PER_BLOCK;
    const Index blocks_per_head = (a.value_dim + COLUMNS_PER_BLOCK - 1) / COLUMNS_PER_BLOCK;
    const Index column = blockIdx.x % blocks_per_head * COLUMNS_PER_BLOCK + lane;
    const Index head = blockIdx.x / blocks_per_head % a.heads;
    const Index segment = a.first_segment + blockIdx.x / blocks_per_head / a.heads;
    // A thread past the last column still takes part in the barriers.
    const bool has_column = column < a.value_dim;
    const int key_dim = has_column ? a.key_dim : 0;
    const int first_token = warp * TOKENS_PER_WARP;

    float* carried = a.carried + (segment * a.heads + head) * a.key_dim * a.value_dim + column;
    for (int row = warp; row < key_dim; row += WARPS_PER_BLOCK) state[row][lane] = carried[row * a.value_dim];
    __syncthreads();

    const Index first = a.starts[segment], end = a.starts[segment + 1];
    for (Index step = 0; step < end - first; ++step) {
        const Index chunk = head * a.chunks + (a.is_backward ? end - 1 - step : first + step);
        const Index keys_at = chunk * CHUNK * a.key_dim;

        Floats<TOKENS_PER_WARP> sums = {};
        for (int row = 0; row < key_dim; row += N) {
            Floats<N> held;
            EACH_LANE(i) held[i] = state[row + i][lane];
#pragma unroll
            for (int token = 0; token < TOKENS_PER_WARP; ++token) {
                auto reader = load<T, N>(a.readers, keys_at + (first_token + token) * a.key_dim + row);
                EACH_LANE(i) sums[token] += reader[i] * held[i];
            }
        }
#pragma unroll
        for (int token = 0; token < TOKENS_PER_WARP; ++token) {
            if (!has_column) break;
            float& value = a.values[(chunk * CHUNK + first_token + token) * a.value_dim + column];
            value += sums[token];
            written[first_token + token][lane] = value;
        }
        __syncthreads();

        const float decay = a.decays[chunk];
        float* recorded = a.states + chunk * a.key_dim * a.value_dim + column;
        for (int row = warp * N; row < key_dim; row += WARPS_PER_BLOCK * N) {
            Floats<N> next;
            EACH_LANE(i) {
                float& record = recorded[(row + i) * a.value_dim];
                next[i] = decay * state[row + i][lane] + (a.is_backward ? record : 0);
                record = state[row + i][lane];
            }
#pragma unroll 8
            for (int token = 0; token < CHUNK; ++token) {
                auto writer = load<T, N>(a.writers, keys_at + token * a.key_dim + row);
                EACH_LANE(i) next[i] += writer[i] * written[token][lane];
            }
            EACH_LANE(i) state[row + i][lane] = next[i];
        }
        __syncthreads();
    }
    for (int row = warp; row < key_dim; row += WARPS_PER_BLOCK) carried[row * a.value_dim] = state[row][lane];
}
VARIANTS(delta_walk, DeltaWalk, fp32, float)
