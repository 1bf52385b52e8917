// A row is read more than once, but only the first pass goes past the cache.

struct NormForward {
    const void *x, *added, *weight, *bias;  // `added` and `bias` may be null.
    void *total, *output;                   // `total` gets `x + added`; with nothing added it is `x`.
    float* moments;
    Index rows, width;
    float eps;
    bool centred;
};

template <typename T, int N>
INLINE void norm_forward(const NormForward& a) {
    const Index start = own_row() * a.width;
    float sum = 0;
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.x, start + column);
        if (a.added) {
            auto added = load<T, N>(a.added, start + column);
            EACH_LANE(i) x[i] += added[i];
            // The sum must be rounded before it is normalised, as the backward pass will read it.
            x = store<T, N>(a.total, start + column, x);
        }
        EACH_LANE(i) sum += a.centred ? x[i] : x[i] * x[i];
    }
    float mean = 0, variance = row_sum(sum) / a.width;
    if (a.centred) {
        mean = variance;
        sum = 0;
        EACH_COLUMN(column, a) {
            auto x = load<T, N>(a.total, start + column);
            EACH_LANE(i) sum += (x[i] - mean) * (x[i] - mean);
        }
        variance = row_sum(sum) / a.width;
    }
    const float scale = 1 / sqrtf(variance + a.eps);
    if (threadIdx.x == 0 && own_row() < a.rows) {
        a.moments[2 * own_row()] = mean;
        a.moments[2 * own_row() + 1] = scale;
    }
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.total, start + column), weight = load<T, N>(a.weight, column);
        EACH_LANE(i) x[i] = (x[i] - mean) * scale * weight[i];
        if (a.bias) {
            auto bias = load<T, N>(a.bias, column);
            EACH_LANE(i) x[i] += bias[i];
        }
        store<T, N>(a.output, start + column, x);
    }
}
KERNEL(norm_forward, NormForward)

struct NormBackward {
    const void *input, *grad, *bypass, *weight;  // `bypass` may be null.
    const float* moments;
    void* grad_input;
    float* shares;  // [stretches, 2, width]: each stretch of rows' share of the weight's and the bias's gradient.
    Index rows, width, rows_per_stretch;
    bool centred;
};

template <typename T, int N>
INLINE void norm_backward(const NormBackward& a) {
    const Index start = own_row() * a.width;
    const float* moments = a.moments + (own_row() < a.rows ? 2 * own_row() : 0);
    const float mean = moments[0], scale = moments[1];
    float centre = 0, along_unit = 0;
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.input, start + column), grad = load<T, N>(a.grad, start + column);
        auto weight = load<T, N>(a.weight, column);
        EACH_LANE(i) {
            centre += grad[i] * weight[i];
            along_unit += grad[i] * weight[i] * (x[i] - mean);
        }
    }
    centre = a.centred ? row_sum(centre) / a.width : 0;
    along_unit = row_sum(along_unit) * scale / a.width;
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.input, start + column), grad = load<T, N>(a.grad, start + column);
        auto weight = load<T, N>(a.weight, column);
        EACH_LANE(i) grad[i] = (grad[i] * weight[i] - centre - (x[i] - mean) * scale * along_unit) * scale;
        if (a.bypass) {
            auto bypass = load<T, N>(a.bypass, start + column);
            EACH_LANE(i) grad[i] += bypass[i];
        }
        store<T, N>(a.grad_input, start + column, grad);
    }
}
KERNEL(norm_backward, NormBackward)

template <typename T, int N>
INLINE void norm_parameters(const NormBackward& a) {
    const auto [stretch, column] = own_item<N>(a.width);
    const Index first = stretch * a.rows_per_stretch;
    if (first >= a.rows) return;
    const Index end = first + a.rows_per_stretch < a.rows ? first + a.rows_per_stretch : a.rows;
    Floats<N> of_weight = {}, of_bias = {};
#pragma unroll 4
    for (Index row = first; row < end; ++row) {
        const float mean = a.moments[2 * row], scale = a.moments[2 * row + 1];
        auto x = load<T, N>(a.input, row * a.width + column), grad = load<T, N>(a.grad, row * a.width + column);
        EACH_LANE(i) {
            of_weight[i] += grad[i] * (x[i] - mean) * scale;
            of_bias[i] += grad[i];
        }
    }
    store<float, N>(a.shares, 2 * stretch * a.width + column, of_weight);
    store<float, N>(a.shares, (2 * stretch + 1) * a.width + column, of_bias);
}
KERNEL(norm_parameters, NormBackward)
