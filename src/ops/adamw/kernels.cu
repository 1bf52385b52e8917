struct AdamWBuffers {
    Listed listed;  // Its flag says whether the weights decay.
    float *master, *exp_avg, *exp_avg_sq;
    const float* grad;
    void* copy;  // It has elements of type T, and may be null.
};

struct AdamW {
    const AdamWBuffers* table;
    Index entries;
    const float* grad_factor;
    float decay_factor, one_minus_beta1, one_minus_beta2, step_size, std_correction, eps;
};

template <typename T, int N>
INLINE void adamw_at(const AdamW& a, const AdamWBuffers& buffers, float grad_factor, Index at) {
    const float decay_factor = buffers.listed.flag ? a.decay_factor : 1;
    auto master = load<float, N>(buffers.master, at);
    auto grads = load<float, N>(buffers.grad, at);
    auto exp_avg = load<float, N>(buffers.exp_avg, at);
    auto exp_avg_sq = load<float, N>(buffers.exp_avg_sq, at);
    EACH_LANE(i) {
        const float grad = grads[i] * grad_factor;
        exp_avg[i] += a.one_minus_beta1 * (grad - exp_avg[i]);
        exp_avg_sq[i] += a.one_minus_beta2 * (grad * grad - exp_avg_sq[i]);
        const float denominator = sqrtf(exp_avg_sq[i]) * a.std_correction + a.eps;
        master[i] = master[i] * decay_factor - a.step_size * exp_avg[i] / denominator;
    }
    store<float, N>(buffers.exp_avg, at, exp_avg);
    store<float, N>(buffers.exp_avg_sq, at, exp_avg_sq);
    store<float, N>(buffers.master, at, master);
    if (buffers.copy) store<T, N>(buffers.copy, at, master);
}

template <typename T, int N>
INLINE void adamw(const AdamW& a) {
    const float grad_factor = *a.grad_factor;
    // Only NaN differs from itself.
    if (grad_factor != grad_factor) return;
    const AdamWBuffers buffers = own_entry(a.table, a.entries);
    for_own_elements<N>(
        buffers.listed, [&](Index at) { adamw_at<T, N>(a, buffers, grad_factor, at); },
        [&](Index at) { adamw_at<T, 1>(a, buffers, grad_factor, at); });
}
VECTOR_KERNEL(adamw, AdamW)
