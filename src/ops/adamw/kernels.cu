struct AdamW {
    float *master, *mean, *variance;
    const float *grad, *grad_scale;
    void* copy;  // It has elements of type T, and may be null.
    Index length;
    float decay_factor, one_minus_beta1, one_minus_beta2, step_size, std_correction, eps;
};

template <typename T, int N>
INLINE void adamw(const AdamW& a) {
    const Index at = own_element<N>();
    const float grad_scale = *a.grad_scale;
    // Only NaN differs from itself.
    if (at >= a.length || grad_scale != grad_scale) return;
    auto master = load<float, N>(a.master, at);
    auto grads = load<float, N>(a.grad, at);
    auto mean = load<float, N>(a.mean, at);
    auto variance = load<float, N>(a.variance, at);
    EACH_LANE(i) {
        const float grad = grads[i] * grad_scale;
        mean[i] += a.one_minus_beta1 * (grad - mean[i]);
        variance[i] += a.one_minus_beta2 * (grad * grad - variance[i]);
        const float denominator = sqrtf(variance[i]) * a.std_correction + a.eps;
        master[i] = master[i] * a.decay_factor - a.step_size * mean[i] / denominator;
    }
    store<float, N>(a.mean, at, mean);
    store<float, N>(a.variance, at, variance);
    store<float, N>(a.master, at, master);
    if (a.copy) store<T, N>(a.copy, at, master);
}
KERNEL(adamw, AdamW)
