// The columns of a row's summary, as in mod.rs.
enum { MAX_LOGIT, SUM_EXP, TARGET_LOGIT, ARGMAX, SUMMARY_WIDTH };

constexpr unsigned MINUS_INFINITY = 0xff800000;

struct Loss {
    Strided logits;
    const Index* targets;
    float* per_row;  // The summaries to write, or the log-sum-exps to read.
    const float* weights;  // Only the gradient reads these.
    Index rows, width;
    Index vocabulary;  // The columns from here to `width` are padding.
    Index first_id;
    float soft_cap;  // It is 0 where there is none.
};

template <typename T, int N>
INLINE Floats<N> load_logits(const Loss& a, Item item) {
    auto logits = load<T, N>(a.logits, item);
    if (a.soft_cap != 0) {
        EACH_LANE(i) logits[i] = a.soft_cap * tanhf(logits[i] / a.soft_cap);
    }
    EACH_LANE(i) logits[i] = item.column + i < a.vocabulary ? logits[i] : __uint_as_float(MINUS_INFINITY);
    return logits;
}

// This is the online softmax: in one pass, each thread sums relative to the largest logit that it has seen so far.
template <typename T, int N>
INLINE void loss_summary(const Loss& a) {
    constexpr float FLOAT_MAX = 3.4028234e38f;
    // The maximum starts finite, so that a logit of minus infinity adds 0 and not NaN.
    float max_logit = -FLOAT_MAX;
    float sum_exp = 0;
    int best_column = 0;
    EACH_COLUMN(column, a) {
        auto logits = load_logits<T, N>(a, {own_row(), column});
        const float previous_max = max_logit;
        EACH_LANE(i) {
            best_column = logits[i] > max_logit ? int(column) + i : best_column;
            max_logit = fmaxf(max_logit, logits[i]);
        }
        // A pack is summed by itself, because one long fp32 sum would lose the many tiny terms beside the largest.
        float pack_sum = 0;
        EACH_LANE(i) pack_sum += fast_exp(logits[i] - max_logit);
        sum_exp = sum_exp * fast_exp(previous_max - max_logit) + pack_sum;
    }
    const float row_max = reduce_row(max_logit, [](float x, float y) { return fmaxf(x, y); });
    sum_exp = row_sum(sum_exp * fast_exp(max_logit - row_max));
    const float own_id = max_logit == row_max ? float(a.first_id + best_column) : FLOAT_MAX;
    const float best_id = reduce_row(own_id, [](float x, float y) { return fminf(x, y); });
    if (threadIdx.x != 0 || own_row() >= a.rows) return;
    const Index target = a.targets[own_row()] - a.first_id;
    float* summary = a.per_row + SUMMARY_WIDTH * own_row();
    summary[MAX_LOGIT] = row_max;
    summary[SUM_EXP] = sum_exp;
    summary[TARGET_LOGIT] = 0 <= target && target < a.vocabulary ? load_logits<T, 1>(a, {own_row(), target})[0] : 0;
    summary[ARGMAX] = best_id;
}
VECTOR_KERNEL(loss_summary, Loss)

template <typename T, int N>
INLINE void loss_gradient(const Loss& a) {
    const auto [row, column] = own_item<N>(a.width);
    if (row >= a.rows) return;
    const Index target_lane = a.targets[row] - a.first_id - column;
    const float logsumexp = a.per_row[row];
    const float weight = a.weights[row];
    const float inverse_cap = a.soft_cap != 0 ? 1 / a.soft_cap : 0;
    auto logits = load_logits<T, N>(a, {row, column});
    EACH_LANE(i) {
        const float tanh = a.soft_cap != 0 && column + i < a.vocabulary ? logits[i] * inverse_cap : 0;
        logits[i] = (fast_exp(logits[i] - logsumexp) - (i == target_lane ? 1 : 0)) * weight * (1 - tanh * tanh);
    }
    store<T, N>(a.logits, {row, column}, logits);
}
VECTOR_KERNEL(loss_gradient, Loss)
