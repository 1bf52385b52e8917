struct SquaredBuffer {
    Listed listed;
    const float* values;
};

struct SquareSum {
    const SquaredBuffer* table;
    Index entries;
    float* sums;  // One for each block.
};

template <int N>
INLINE float squares_at(const float* buffer, Index at) {
    auto values = load<float, N>(buffer, at);
    float sum = 0;
    EACH_LANE(i) sum += values[i] * values[i];
    return sum;
}

INLINE void square_sum(const SquareSum& a) {
    const SquaredBuffer buffer = own_entry(a.table, a.entries);
    float sum = 0;
    for_own_elements<4>(
        buffer.listed, [&](Index at) { sum += squares_at<4>(buffer.values, at); },
        [&](Index at) { sum += squares_at<1>(buffer.values, at); });
    sum = row_sum(sum);
    if (threadIdx.x == 0) a.sums[blockIdx.x] = sum;
}
ENTRY(square_sum_fp32_vector, SquareSum, square_sum)
