struct Combine {
    Strided rows;
    const Index* positions;
    Strided sums;
    Index tokens, top_k, width;
};

template <typename T, int N>
INLINE void combine(const Combine& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.tokens) return;
    Floats<N> sum = {};
    for (Index choice = 0; choice < a.top_k; ++choice) {
        auto row = load<T, N>(a.rows, {a.positions[item.row * a.top_k + choice], item.column});
        EACH_LANE(i) sum[i] += row[i];
    }
    store<T, N>(a.sums, item, sum);
}
KERNEL(combine, Combine)
