struct AdamW {
    float *master, *exp_avg, *exp_avg_sq;
    const float *grad, *grad_factor;
    void* copy;  // It has elements of type T, and may be null.
    Index length;
    float decay_factor, one_minus_beta1, one_minus_beta2, step_size, std_correction, eps;
};

template <typename T, int N>
INLINE void adamw(const AdamW& a) {
    const Index at = own_element<N>();
    const float grad_factor = *a.grad_factor;
    // Only NaN differs from itself.
    if (at >= a.length || grad_factor != grad_factor) return;
    auto master = load<float, N>(a.master, at);
    auto grads = load<float, N>(a.grad, at);
    auto exp_avg = load<float, N>(a.exp_avg, at);
    auto exp_avg_sq = load<float, N>(a.exp_avg_sq, at);
    EACH_LANE(i) {
        const float grad = grads[i] * grad_factor;
        exp_avg[i] += a.one_minus_beta1 * (grad - exp_avg[i]);
        exp_avg_sq[i] += a.one_minus_beta2 * (grad * grad - exp_avg_sq[i]);
        const float denominator = sqrtf(exp_avg_sq[i]) * a.std_correction + a.eps;
        master[i] = master[i] * a.decay_factor - a.step_size * exp_avg[i] / denominator;
    }
    store<float, N>(a.exp_avg, at, exp_avg);
    store<float, N>(a.exp_avg_sq, at, exp_avg_sq);
    store<float, N>(a.master, at, master);
    if (a.copy) store<T, N>(a.copy, at, master);
}
KERNEL(adamw, AdamW)
