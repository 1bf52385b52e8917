// A thread keeps this many of A's rows, or of their sums, in registers. A higher rank takes further passes.
constexpr int RANKS_AT_ONCE = 16;
constexpr int TOKENS_PER_WARP = 4;

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < count; ++index)

struct LowRankDropout {
    Strided x;  // The input, or its gradient.
    const void* a;
    void* low_rank;  // [rows, rank]: the result, or its gradient.
    float* grad_a_terms;  // [runs of tokens, rank, width]
    Index rows, width, rank, tokens_per_thread;
    Mask mask;
};

// Past the last rank, these two give zeros.
template <typename T, int N>
INLINE Floats<N> load_a(const LowRankDropout& a, Index rank, Index column) {
    return rank < a.rank ? load<T, N>(a.a, rank * a.width + column) : Floats<N>{};
}

template <typename T>
INLINE float load_low_rank(const LowRankDropout& a, Index row, Index rank) {
    return rank < a.rank ? load<T, 1>(a.low_rank, row * a.rank + rank)[0] : 0;
}

template <typename T, int N>
INLINE void low_rank_forward(const LowRankDropout& a) {
    const Index first_row = own_row() * TOKENS_PER_WARP;
    if (first_row >= a.rows) return;
    for (Index first_rank = 0; first_rank < a.rank; first_rank += RANKS_AT_ONCE) {
        float sums[TOKENS_PER_WARP][RANKS_AT_ONCE] = {};
        for (Index column = threadIdx.x * N; column < a.width; column += blockDim.x * N) {
            Floats<N> x[TOKENS_PER_WARP];
            UNROLLED(token, TOKENS_PER_WARP) {
                // Past the end the first row is read again, and those sums are not stored.
                const Item item = {first_row + token < a.rows ? first_row + token : first_row, column};
                x[token] = masked(a.mask, item, load<T, N>(a.x, item));
            }
            UNROLLED(rank, RANKS_AT_ONCE) {
                auto factors = load_a<T, N>(a, first_rank + rank, column);
                UNROLLED(token, TOKENS_PER_WARP) {
                    EACH_LANE(i) sums[token][rank] = fmaf(x[token][i], factors[i], sums[token][rank]);
                }
            }
        }
        UNROLLED(token, TOKENS_PER_WARP) UNROLLED(rank, RANKS_AT_ONCE) {
            const float sum = row_sum(sums[token][rank]);
            if (threadIdx.x == 0 && first_row + token < a.rows && first_rank + rank < a.rank) {
                store<T, 1>(a.low_rank, (first_row + token) * a.rank + first_rank + rank, {{sum}});
            }
        }
    }
}
KERNEL(low_rank_forward, LowRankDropout)

template <typename T, int N>
INLINE void low_rank_grad_input(const LowRankDropout& a) {
    const auto [run, column] = own_item<N>(a.width);
    const Index first_row = run * a.tokens_per_thread;
    for (Index first_rank = 0; first_rank < a.rank; first_rank += RANKS_AT_ONCE) {
        Floats<N> factors[RANKS_AT_ONCE];
        UNROLLED(rank, RANKS_AT_ONCE) factors[rank] = load_a<T, N>(a, first_rank + rank, column);
        for (Index row = first_row; row < first_row + a.tokens_per_thread && row < a.rows; ++row) {
            auto total = load<T, N>(a.x, {row, column});
            Floats<N> term = {};
            UNROLLED(rank, RANKS_AT_ONCE) {
                const float grad = load_low_rank<T>(a, row, first_rank + rank);
                EACH_LANE(i) term[i] = fmaf(grad, factors[rank][i], term[i]);
            }
            term = masked(a.mask, {row, column}, term);
            EACH_LANE(i) total[i] += term[i];
            store<T, N>(a.x, {row, column}, total);
        }
    }
}
KERNEL(low_rank_grad_input, LowRankDropout)

template <typename T, int N>
INLINE void low_rank_grad_a(const LowRankDropout& a) {
    const auto [run, column] = own_item<N>(a.width);
    const Index first_row = run * a.tokens_per_thread;
    for (Index first_rank = 0; first_rank < a.rank && first_row < a.rows; first_rank += RANKS_AT_ONCE) {
        Floats<N> sums[RANKS_AT_ONCE] = {};
        for (Index row = first_row; row < first_row + a.tokens_per_thread && row < a.rows; ++row) {
            auto x = masked(a.mask, {row, column}, load<T, N>(a.x, {row, column}));
            UNROLLED(rank, RANKS_AT_ONCE) {
                const float grad = load_low_rank<T>(a, row, first_rank + rank);
                EACH_LANE(i) sums[rank][i] = fmaf(grad, x[i], sums[rank][i]);
            }
        }
        UNROLLED(rank, RANKS_AT_ONCE) {
            const Index at = (run * a.rank + first_rank + rank) * a.width + column;
            if (first_rank + rank < a.rank) store<float, N>(a.grad_a_terms, at, sums[rank]);
        }
    }
}
KERNEL(low_rank_grad_a, LowRankDropout)
