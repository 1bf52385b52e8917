// A row is read more than once, but later passes find it in the cache.

template <typename T, int N, typename Arguments>
INLINE Floats<N> load_weight(const Arguments& a, Index column) {
    auto weight = load<T, N>(a.weight, column);
    EACH_LANE(i) weight[i] += a.weight_offset;
    return weight;
}

// Rows that may be the heads in some of the columns of a wider matrix.
struct Heads {
    Strided matrix;
    Index per_token;
};

INLINE Item start_of(const Heads& heads, Index row, Index width) {
    return {row / heads.per_token, row % heads.per_token * width};
}

struct NormForward {
    Heads x, output;  // They may be the same.
    const void *residual, *weight, *bias;  // `residual` and `bias` may be null.
    void* summed;                          // It gets `x + residual`, unless it is `x` itself.
    float* moments;
    Index rows, width;
    float eps;
    float weight_offset;
    bool centred, saves_sum;
};

template <typename T, int N>
INLINE void norm_forward(const NormForward& a) {
    const Index start = own_row() * a.width;
    const auto [token, first_column] = start_of(a.x, own_row(), a.width);
    float sum = 0;
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.x.matrix, {token, first_column + column});
        if (a.residual) {
            auto residual = load<T, N>(a.residual, start + column);
            EACH_LANE(i) x[i] += residual[i];
        }
        // The sum must be rounded before it is normalised, as the backward pass will read it.
        if (a.saves_sum) x = store<T, N>(a.summed, start + column, x);
        EACH_LANE(i) sum += a.centred ? x[i] : x[i] * x[i];
    }
    float mean = 0;
    float variance = row_sum(sum) / a.width;
    if (a.centred) {
        // For layer norm, the first pass summed the values and not their squares.
        mean = variance;
        sum = 0;
        EACH_COLUMN(column, a) {
            auto x = load<T, N>(a.summed, start + column);
            EACH_LANE(i) sum += (x[i] - mean) * (x[i] - mean);
        }
        variance = row_sum(sum) / a.width;
    }
    const float rstd = 1 / sqrtf(variance + a.eps);
    if (threadIdx.x == 0 && own_row() < a.rows) {
        a.moments[2 * own_row()] = mean;
        a.moments[2 * own_row() + 1] = rstd;
    }
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.summed, start + column);
        auto weight = load_weight<T, N>(a, column);
        EACH_LANE(i) x[i] = (x[i] - mean) * rstd * weight[i];
        if (a.bias) {
            auto bias = load<T, N>(a.bias, column);
            EACH_LANE(i) x[i] += bias[i];
        }
        store<T, N>(a.output.matrix, {token, first_column + column}, x);
    }
}
KERNEL(norm_forward, NormForward)

struct NormBackward {
    Heads grad, grad_input;                      // They may be the same.
    const void *input, *grad_residual, *weight;  // `grad_residual` may be null.
    const float* moments;
    float* partial_sums;  // [chunks, 2, width]: the weight's and the bias's gradient, summed over a chunk of rows.
    Index rows, width, rows_per_chunk;
    float weight_offset;
    bool centred;
};

template <typename T, int N>
INLINE void norm_backward(const NormBackward& a) {
    const Index start = own_row() * a.width;
    const auto [token, first_column] = start_of(a.grad, own_row(), a.width);
    const float* moments = a.moments + (own_row() < a.rows ? 2 * own_row() : 0);
    const float mean = moments[0], rstd = moments[1];
    float centre = 0, projection = 0;
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.input, start + column);
        auto grad = load<T, N>(a.grad.matrix, {token, first_column + column});
        auto weight = load_weight<T, N>(a, column);
        EACH_LANE(i) {
            centre += grad[i] * weight[i];
            projection += grad[i] * weight[i] * (x[i] - mean);
        }
    }
    centre = a.centred ? row_sum(centre) / a.width : 0;
    projection = row_sum(projection) * rstd / a.width;
    EACH_COLUMN(column, a) {
        auto x = load<T, N>(a.input, start + column);
        auto grad = load<T, N>(a.grad.matrix, {token, first_column + column});
        auto weight = load_weight<T, N>(a, column);
        EACH_LANE(i) grad[i] = (grad[i] * weight[i] - centre - (x[i] - mean) * rstd * projection) * rstd;
        if (a.grad_residual) {
            auto grad_residual = load<T, N>(a.grad_residual, start + column);
            EACH_LANE(i) grad[i] += grad_residual[i];
        }
        store<T, N>(a.grad_input.matrix, {token, first_column + column}, grad);
    }
}
KERNEL(norm_backward, NormBackward)

template <typename T, int N>
INLINE void norm_parameters(const NormBackward& a) {
    const auto [chunk, column] = own_item<N>(a.width);
    const Index first = chunk * a.rows_per_chunk;
    if (first >= a.rows) return;
    const Index end = first + a.rows_per_chunk < a.rows ? first + a.rows_per_chunk : a.rows;
    Floats<N> grad_weight = {}, grad_bias = {};
#pragma unroll 4
    for (Index row = first; row < end; ++row) {
        const float mean = a.moments[2 * row], rstd = a.moments[2 * row + 1];
        auto x = load<T, N>(a.input, row * a.width + column);
        const auto [token, first_column] = start_of(a.grad, row, a.width);
        auto grad = load<T, N>(a.grad.matrix, {token, first_column + column});
        EACH_LANE(i) {
            grad_weight[i] += grad[i] * (x[i] - mean) * rstd;
            grad_bias[i] += grad[i];
        }
    }
    store<float, N>(a.partial_sums, 2 * chunk * a.width + column, grad_weight);
    store<float, N>(a.partial_sums, (2 * chunk + 1) * a.width + column, grad_bias);
}
KERNEL(norm_parameters, NormBackward)
