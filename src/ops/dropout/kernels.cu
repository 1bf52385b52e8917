struct Dropout {
    const void* x;
    const Index* token_keys;
    void* output;
    Index rows, width;
    unsigned first_key;  // The site plus the first column.
    unsigned threshold, first_multiplier, second_multiplier;
    float scale;
};

template <typename T, int N>
INLINE void dropout(const Dropout& a) {
    const auto hash = [&](unsigned bits) {
        bits = (bits ^ (bits >> 16)) * a.first_multiplier;
        bits = (bits ^ (bits >> 15)) * a.second_multiplier;
        return bits ^ (bits >> 15);
    };
    const auto [row, column] = own_item<N>(a.width);
    if (row >= a.rows) return;
    const unsigned token_key = a.token_keys[row];
    const unsigned first_key = a.first_key + column;
    auto x = load<T, N>(a.x, own_element<N>());
    EACH_LANE(i) x[i] *= hash(token_key ^ hash(first_key + i)) >= a.threshold ? a.scale : 0;
    store<T, N>(a.output, own_element<N>(), x);
}
KERNEL(dropout, Dropout)
