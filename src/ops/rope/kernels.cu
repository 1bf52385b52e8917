struct Rope {
    void* heads;
    const float *cos, *sin;
    Index rows, stride, heads_per_row, half;  // A head has `2 * half` elements.
    float sign;
};

template <typename T, int N>
INLINE void rope(const Rope& a) {
    const auto [head, column] = own_item<N>(a.half);
    const Index row = head / a.heads_per_row;
    if (row >= a.rows) return;
    const Index at = row * a.stride + head % a.heads_per_row * 2 * a.half + column;
    auto first = load<T, N>(a.heads, at);
    auto second = load<T, N>(a.heads, at + a.half);
    auto cos = load<float, N>(a.cos, row * a.half + column);
    auto sin = load<float, N>(a.sin, row * a.half + column);
    EACH_LANE(i) {
        const float x = first[i], y = second[i];
        first[i] = x * cos[i] - y * sin[i] * a.sign;
        second[i] = y * cos[i] + x * sin[i] * a.sign;
    }
    store<T, N>(a.heads, at, first);
    store<T, N>(a.heads, at + a.half, second);
}
KERNEL(rope, Rope)
