struct Activation {
    const void *x, *grad;  // `grad` is null in the forward pass.
    void* result;
    Index rows, width;  // The shape of the forward pass's output.
    bool gelu;
};

INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }
INLINE float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
INLINE float normal_pdf(float x) { return 0.39894228f * fast_exp(-0.5f * x * x); }

template <typename T, int N>
INLINE void gated_forward(const Activation& a) {
    const auto [row, column] = own_item<N>(a.width);
    if (row >= a.rows) return;
    const Index at = 2 * row * a.width + column;
    auto gate = load<T, N>(a.x, at);
    auto up = load<T, N>(a.x, at + a.width);
    EACH_LANE(i) up[i] *= gate[i] * sigmoid(gate[i]);
    store<T, N>(a.result, own_element<N>(), up);
}
KERNEL(gated_forward, Activation)

template <typename T, int N>
INLINE void gated_backward(const Activation& a) {
    const auto [row, column] = own_item<N>(a.width);
    if (row >= a.rows) return;
    const Index at = 2 * row * a.width + column;
    auto gate = load<T, N>(a.x, at);
    auto up = load<T, N>(a.x, at + a.width);
    auto grad = load<T, N>(a.grad, own_element<N>());
    Floats<N> grad_gate, grad_up;
    EACH_LANE(i) {
        const float sig = sigmoid(gate[i]);
        grad_gate[i] = grad[i] * up[i] * sig * (1 + gate[i] * (1 - sig));
        grad_up[i] = grad[i] * gate[i] * sig;
    }
    store<T, N>(a.result, at, grad_gate);
    store<T, N>(a.result, at + a.width, grad_up);
}
KERNEL(gated_backward, Activation)

template <typename T, int N>
INLINE void plain_forward(const Activation& a) {
    const Index at = own_element<N>();
    if (at >= a.rows * a.width) return;
    auto x = load<T, N>(a.x, at);
    if (a.gelu) {
        EACH_LANE(i) x[i] *= normal_cdf(x[i]);
    } else {
        // fmaxf would turn a NaN into 0, and so hide an overflow.
        EACH_LANE(i) x[i] = x[i] < 0 ? 0 : x[i];
    }
    store<T, N>(a.result, at, x);
}
KERNEL(plain_forward, Activation)

template <typename T, int N>
INLINE void plain_backward(const Activation& a) {
    const Index at = own_element<N>();
    if (at >= a.rows * a.width) return;
    auto x = load<T, N>(a.x, at);
    auto grad = load<T, N>(a.grad, at);
    if (a.gelu) {
        EACH_LANE(i) grad[i] *= normal_cdf(x[i]) + x[i] * normal_pdf(x[i]);
    } else {
        EACH_LANE(i) grad[i] = x[i] > 0 ? grad[i] : 0;
    }
    store<T, N>(a.result, at, grad);
}
KERNEL(plain_backward, Activation)
