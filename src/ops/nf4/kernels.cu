struct UnpackNf4 {
    const unsigned char* packed;
    Strided values;
    Index rows, width, row_bytes, codes_start;
};

// This is not in constant memory, which would serve a warp's different indices one after another.
__device__ const float NF4_LEVELS[16] = {
    -1.0f,      -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
    0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1.0f,
};

template <typename T, int N>
INLINE void unpack_nf4(const UnpackNf4& a) {
    const Item item = own_item<N>(a.width);
    if (item.row >= a.rows) return;
    const unsigned char* row = a.packed + item.row * a.row_bytes;
    const int column = item.column;
    const int first = *reinterpret_cast<const int*>(row) + column;
    // A thread's values lie in at most two blocks, and their codes in one word of eight.
    const float* scales = reinterpret_cast<const float*>(row) + 1;
    const float first_scale = scales[first / 64];
    const float last_scale = scales[(first + N - 1) / 64];
    const unsigned word = reinterpret_cast<const unsigned*>(row + a.codes_start)[column / 8];
    Floats<N> values;
    EACH_LANE(i) {
        // The first code of each byte is its high half.
        const unsigned code = word >> 4 * ((column + i) % 8 ^ 1) & 15;
        values[i] = NF4_LEVELS[code] * (first % 64 + i < 64 ? first_scale : last_scale);
    }
    store<T, N>(a.values, item, values);
}
KERNEL(unpack_nf4, UnpackNf4)
