struct AdamW {
    float *master, *mean, *variance;
    const float *grad, *grad_scale;
    void* copy;  // Of T; may be null.
    Index length;
    float keep, blend[2], step_size, deviation_scale, eps;
};

template <typename T, int N>
INLINE void adamw(const AdamW& a) {
    const Index at = own_element<N>();
    const float grad_scale = *a.grad_scale;
    if (at >= a.length || grad_scale != grad_scale) return;
    auto master = load<float, N>(a.master, at), grads = load<float, N>(a.grad, at);
    auto mean = load<float, N>(a.mean, at), variance = load<float, N>(a.variance, at);
    EACH_LANE(i) {
        const float grad = grads[i] * grad_scale;
        mean[i] += a.blend[0] * (grad - mean[i]);
        variance[i] += a.blend[1] * (grad * grad - variance[i]);
        master[i] = master[i] * a.keep - a.step_size * mean[i] / (sqrtf(variance[i]) * a.deviation_scale + a.eps);
    }
    store<float, N>(a.mean, at, mean);
    store<float, N>(a.variance, at, variance);
    store<float, N>(a.master, at, master);
    if (a.copy) store<T, N>(a.copy, at, master);
}
KERNEL(adamw, AdamW)
