struct Loss {
    void* logits;
    const Index* targets;
    float* per_row;  // The summaries to write, or the logarithms of softmax's denominators to read.
    const float* weights;  // Only the gradient reads these.
    Index rows, width, stride, first_id;
};

// One pass: each thread sums relative to the largest logit that it has seen so far.
template <typename T, int N>
INLINE void loss_summary(const Loss& a) {
    constexpr float HUGE_FLOAT = 3.4028234e38f;
    const Index start = own_row() * a.stride;
    // Finite, so that a logit of minus infinity adds 0 and not NaN.
    float largest = -HUGE_FLOAT, total = 0;
    int best_column = 0;
    EACH_COLUMN(column, a) {
        auto logits = load<T, N>(a.logits, start + column);
        const float before = largest;
        EACH_LANE(i) {
            best_column = logits[i] > largest ? int(column) + i : best_column;
            largest = fmaxf(largest, logits[i]);
        }
        // Summed apart: one long fp32 sum would lose the many tiny terms beside the largest.
        float of_pack = 0;
        EACH_LANE(i) of_pack += fast_exp(logits[i] - largest);
        total = total * fast_exp(before - largest) + of_pack;
    }
    const float overall = reduce_row(largest, [](float x, float y) { return fmaxf(x, y); });
    total = row_sum(total * fast_exp(largest - overall));
    const float own_id = largest == overall ? float(a.first_id + best_column) : HUGE_FLOAT;
    const float best_id = reduce_row(own_id, [](float x, float y) { return fminf(x, y); });
    if (threadIdx.x != 0 || own_row() >= a.rows) return;
    const Index target = a.targets[own_row()] - a.first_id;
    float* summary = a.per_row + 4 * own_row();
    summary[0] = overall;
    summary[1] = total;
    summary[2] = 0 <= target && target < a.width ? load<T, 1>(a.logits, start + target)[0] : 0;
    summary[3] = best_id;
}
KERNEL(loss_summary, Loss)

template <typename T, int N>
INLINE void loss_gradient(const Loss& a) {
    const auto [row, column] = own_item<N>(a.width);
    if (row >= a.rows) return;
    const Index target_lane = a.targets[row] - a.first_id - column;
    const float logsumexp = a.per_row[row], weight = a.weights[row];
    auto logits = load<T, N>(a.logits, row * a.stride + column);
    EACH_LANE(i) logits[i] = (fast_exp(logits[i] - logsumexp) - (i == target_lane ? 1 : 0)) * weight;
    store<T, N>(a.logits, row * a.stride + column, logits);
}
KERNEL(loss_gradient, Loss)
