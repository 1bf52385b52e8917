// The variants of `Activation` in mod.rs.
enum Function : int { SILU, RELU, GELU, GELU_TANH, SIGMOID };

struct Activation {
    Strided input, multiplier;  // `multiplier` may be null.
    Strided output;             // The backward pass reads the output's gradient from here.
    Strided grad_input, grad_multiplier;
    Index rows, width;
    Function function;
};

// Replaces each lane with the function's value there, and returns the slopes.
template <int N>
INLINE Floats<N> activate(Function function, Floats<N>& x) {
    Floats<N> slopes;
    const auto set = [&](int lane, Point point) {
        x[lane] = point.value;
        slopes[lane] = point.slope;
    };
    if (function == SILU) {
        EACH_LANE(i) set(i, silu(x[i]));
    } else if (function == RELU) {
        // fmaxf would turn a NaN into 0, and so hide an overflow.
        EACH_LANE(i) set(i, {x[i] < 0 ? 0 : x[i], x[i] > 0 ? 1.0f : 0.0f});
    } else if (function == GELU) {
        EACH_LANE(i) {
            const float cdf = 0.5f + 0.5f * erff(x[i] * 0.70710678f);
            set(i, {x[i] * cdf, cdf + x[i] * 0.39894228f * fast_exp(-0.5f * x[i] * x[i])});
        }
    } else if (function == GELU_TANH) {
        // This uses (1 + tanh(u)) / 2 = sigmoid(2 u). The factor is twice the square root of 2 / pi.
        constexpr float FACTOR = 1.5957691f, CUBIC = 0.044715f;
        EACH_LANE(i) {
            const float square = x[i] * x[i];
            const Point gate = sigmoid(FACTOR * x[i] * (1 + CUBIC * square));
            set(i, {x[i] * gate.value, gate.value + x[i] * gate.slope * FACTOR * (1 + 3 * CUBIC * square)});
        }
    } else {
        EACH_LANE(i) set(i, sigmoid(x[i]));
    }
    return slopes;
}

template <typename T, int N>
INLINE void activation_forward(const Activation& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    auto x = load<T, N>(a.input, item);
    activate<N>(a.function, x);
    if (a.multiplier.data) {
        auto multiplier = load<T, N>(a.multiplier, item);
        EACH_LANE(i) x[i] *= multiplier[i];
    }
    store<T, N>(a.output, item, x);
}
KERNEL(activation_forward, Activation)

template <typename T, int N>
INLINE void activation_backward(const Activation& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    auto x = load<T, N>(a.input, item);
    auto grad = load<T, N>(a.output, item);
    auto slopes = activate<N>(a.function, x);
    if (a.multiplier.data) {
        auto multiplier = load<T, N>(a.multiplier, item);
        EACH_LANE(i) {
            slopes[i] *= multiplier[i];
            x[i] *= grad[i];
        }
        store<T, N>(a.grad_multiplier, item, x);
    }
    EACH_LANE(i) grad[i] *= slopes[i];
    store<T, N>(a.grad_input, item, grad);
}
KERNEL(activation_backward, Activation)
