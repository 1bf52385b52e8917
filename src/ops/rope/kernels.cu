struct Rope {
    Strided heads;
    const float *cos, *sin;
    Index rows, heads_per_row, head_dim, pairs;
    float sign;
};

template <typename T, int N>
INLINE void rope(const Rope& a) {
    const auto [head, pair] = own_item<N>(a.pairs);
    const Index row = head / a.heads_per_row;
    if (row >= a.rows) return;
    const Index column = head % a.heads_per_row * a.head_dim + pair;
    auto first = load<T, N>(a.heads, {row, column});
    auto second = load<T, N>(a.heads, {row, column + a.pairs});
    auto cos = load<float, N>(a.cos, row * a.pairs + pair);
    auto sin = load<float, N>(a.sin, row * a.pairs + pair);
    EACH_LANE(i) {
        const float x = first[i], y = second[i];
        first[i] = x * cos[i] - y * sin[i] * a.sign;
        second[i] = y * cos[i] + x * sin[i] * a.sign;
    }
    store<T, N>(a.heads, {row, column}, first);
    store<T, N>(a.heads, {row, column + a.pairs}, second);
}
KERNEL(rope, Rope)
