struct Dropout {
    const void* x;
    const Index* token_keys;
    void* output;
    Index rows, width;
    unsigned first_key, threshold, multipliers[2];  // `first_key` is the site plus the first column.
    float scale;
};

template <typename T, int N>
INLINE void dropout(const Dropout& a) {
    const auto scramble = [&](unsigned bits) {
        bits = (bits ^ (bits >> 16)) * a.multipliers[0];
        bits = (bits ^ (bits >> 15)) * a.multipliers[1];
        return bits ^ (bits >> 15);
    };
    const auto [row, column] = own_item<N>(a.width);
    if (row >= a.rows) return;
    const unsigned token_key = a.token_keys[row], first_key = a.first_key + column;
    auto x = load<T, N>(a.x, own_element<N>());
    EACH_LANE(i) x[i] *= scramble(token_key ^ scramble(first_key + i)) >= a.threshold ? a.scale : 0;
    store<T, N>(a.output, own_element<N>(), x);
}
KERNEL(dropout, Dropout)
