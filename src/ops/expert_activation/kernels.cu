// This uses `Function` and `activate`, so it comes after activation/kernels.cu in the source.

struct ExpertActivation {
    Strided projected;
    Strided bias;  // It may be null, and `experts` with it.
    const Index* experts;
    const float* weights;
    Strided output;  // The backward pass reads the output's gradient from here.
    Strided grad_projected;
    float* grad_weights;
    Index rows, width;
    Function function;
    float alpha, limit;  // `alpha` is 0 where there is no clamp.
};

// The function's input and its multiplier, and their slopes with respect to `projected`.
template <int N>
struct GateOperands { Floats<N> gate, up, gate_slopes, up_slopes; };

template <typename T, int N>
INLINE Floats<N> load_biased(const ExpertActivation& a, Item item) {
    auto values = load<T, N>(a.projected, item);
    if (a.bias.data) {
        auto bias = load<T, N>(a.bias, {a.experts[item.row], item.column});
        EACH_LANE(i) values[i] += bias[i];
    }
    return values;
}

template <typename T, int N>
INLINE GateOperands<N> load_operands(const ExpertActivation& a, Item item) {
    GateOperands<N> x;
    x.gate = load_biased<T, N>(a, item);
    x.up = load_biased<T, N>(a, {item.row, a.width + item.column});
    EACH_LANE(i) x.gate_slopes[i] = x.up_slopes[i] = 1;
    if (a.alpha == 0) return x;
    const float inverse_alpha = 1 / a.alpha;
    EACH_LANE(i) {
        // fminf and fmaxf would turn a NaN into the limit, and so hide an overflow.
        const bool clamps_gate = x.gate[i] > a.limit, clamps_up = fabsf(x.up[i]) > a.limit;
        x.gate[i] = a.alpha * (clamps_gate ? a.limit : x.gate[i]);
        x.up[i] = inverse_alpha * ((clamps_up ? copysignf(a.limit, x.up[i]) : x.up[i]) + 1);
        x.gate_slopes[i] = clamps_gate ? 0 : a.alpha;
        x.up_slopes[i] = clamps_up ? 0 : inverse_alpha;
    }
    return x;
}

template <typename T, int N>
INLINE void expert_activation_forward(const ExpertActivation& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    auto x = load_operands<T, N>(a, item);
    activate<N>(a.function, x.gate);
    const float weight = a.weights[item.row];
    EACH_LANE(i) x.gate[i] *= x.up[i] * weight;
    store<T, N>(a.output, item, x.gate);
}
KERNEL(expert_activation_forward, ExpertActivation)

template <typename T, int N>
INLINE void expert_activation_backward(const ExpertActivation& a) {
    const Index row = own_row();
    float grad_weight = 0;
    EACH_COLUMN(column, a) {
        auto x = load_operands<T, N>(a, {row, column});
        auto slopes = activate<N>(a.function, x.gate);
        auto grad = load<T, N>(a.output, {row, column});
        const float weight = a.weights[row];
        Floats<N> grad_gate, grad_up;
        EACH_LANE(i) {
            grad_weight += grad[i] * x.gate[i] * x.up[i];
            grad_gate[i] = weight * grad[i] * x.up[i] * slopes[i] * x.gate_slopes[i];
            grad_up[i] = weight * grad[i] * x.gate[i] * x.up_slopes[i];
        }
        store<T, N>(a.grad_projected, {row, column}, grad_gate);
        store<T, N>(a.grad_projected, {row, a.width + column}, grad_up);
    }
    grad_weight = row_sum(grad_weight);
    if (threadIdx.x == 0 && row < a.rows) a.grad_weights[row] = grad_weight;
}
KERNEL(expert_activation_backward, ExpertActivation)
