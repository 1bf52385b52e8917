struct SquareSum {
    const float* values;
    float* sums;  // One for each block.
    Index length, per_block;
};

template <typename T, int N>
INLINE void square_sum(const SquareSum& a) {
    const Index start = blockIdx.x * a.per_block;
    const Index end = start + a.per_block < a.length ? start + a.per_block : a.length;
    float sum = 0;
    for (Index at = start + threadIdx.x * N; at < end; at += blockDim.x * N) {
        auto values = load<T, N>(a.values, at);
        EACH_LANE(i) sum += values[i] * values[i];
    }
    sum = row_sum(sum);
    if (threadIdx.x == 0) a.sums[blockIdx.x] = sum;
}
VARIANTS(square_sum, SquareSum, fp32, float)
