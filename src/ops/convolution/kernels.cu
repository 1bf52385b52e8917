// The indices are those of `Windows` in mod.rs.
struct Convolution {
    Strided x;
    Strided output;  // The backward pass reads the output's gradient from here.
    Strided grad_x;
    const float* weight;  // [taps, width]
    const Index *sources, *readers, *reader_starts;
    float* grad_sums;     // [rows, width]
    float* partial_sums;  // [chunks, taps, width]: the weight's gradient, summed over a chunk of rows.
    Index rows, width, taps, rows_per_chunk;
};

template <typename T, int N>
INLINE Floats<N> window_sums(const Convolution& a, Item item) {
    Floats<N> sums = {};
    for (Index tap = 0; tap < a.taps; ++tap) {
        const Index source = a.sources[item.row * a.taps + tap];
        if (source == a.rows) continue;
        auto x = load<T, N>(a.x, {source, item.column});
        auto weight = load<float, N>(a.weight, tap * a.width + item.column);
        EACH_LANE(i) sums[i] += weight[i] * x[i];
    }
    return sums;
}

template <typename T, int N>
INLINE void convolution_forward(const Convolution& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    auto sums = window_sums<T, N>(a, item);
    EACH_LANE(i) sums[i] = silu(sums[i]).value;
    store<T, N>(a.output, item, sums);
}
KERNEL(convolution_forward, Convolution)

template <typename T, int N>
INLINE void convolution_grad_sums(const Convolution& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    auto sums = window_sums<T, N>(a, item);
    auto grad = load<T, N>(a.output, item);
    EACH_LANE(i) grad[i] *= silu(sums[i]).slope;
    store<float, N>(a.grad_sums, own_element<N>(), grad);
}
KERNEL(convolution_grad_sums, Convolution)

template <typename T, int N>
INLINE void convolution_grad_x(const Convolution& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    Floats<N> grad_x = {};
    for (Index at = a.reader_starts[item.row]; at < a.reader_starts[item.row + 1]; ++at) {
        const Index reader = a.readers[at];
        auto grad = load<float, N>(a.grad_sums, reader / a.taps * a.width + item.column);
        auto weight = load<float, N>(a.weight, reader % a.taps * a.width + item.column);
        EACH_LANE(i) grad_x[i] += weight[i] * grad[i];
    }
    store<T, N>(a.grad_x, item, grad_x);
}
KERNEL(convolution_grad_x, Convolution)

template <typename T, int N>
INLINE void convolution_grad_weight(const Convolution& a) {
    const auto [chunk_and_tap, column] = own_item<N>(a.width);
    const Index tap = chunk_and_tap % a.taps;
    const Index first = chunk_and_tap / a.taps * a.rows_per_chunk;
    if (first >= a.rows) return;
    const Index end = first + a.rows_per_chunk < a.rows ? first + a.rows_per_chunk : a.rows;
    Floats<N> grad_weight = {};
    for (Index row = first; row < end; ++row) {
        const Index source = a.sources[row * a.taps + tap];
        if (source == a.rows) continue;
        auto x = load<T, N>(a.x, {source, column});
        auto grad = load<float, N>(a.grad_sums, row * a.width + column);
        EACH_LANE(i) grad_weight[i] += grad[i] * x[i];
    }
    store<float, N>(a.partial_sums, own_element<N>(), grad_weight);
}
KERNEL(convolution_grad_weight, Convolution)
