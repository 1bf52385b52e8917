struct Mask {
    const Index* token_keys;
    unsigned first_key;  // The site plus the first column.
    unsigned threshold, first_multiplier, second_multiplier;
    float scale;
};

// Applies the mask to the N elements that start at `item`.
template <int N>
INLINE Floats<N> masked(const Mask& mask, Item item, Floats<N> x) {
    const auto hash = [&](unsigned bits) {
        bits = (bits ^ (bits >> 16)) * mask.first_multiplier;
        bits = (bits ^ (bits >> 15)) * mask.second_multiplier;
        return bits ^ (bits >> 15);
    };
    const unsigned token_key = mask.token_keys[item.row];
    const unsigned first_key = mask.first_key + item.column;
    EACH_LANE(i) x[i] *= hash(token_key ^ hash(first_key + i)) >= mask.threshold ? mask.scale : 0;
    return x;
}

struct Dropout {
    const void* x;
    void* output;
    Index rows, width;
    Mask mask;
};

template <typename T, int N>
INLINE void dropout(const Dropout& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    store<T, N>(a.output, own_element<N>(), masked(a.mask, item, load<T, N>(a.x, own_element<N>())));
}
KERNEL(dropout, Dropout)
