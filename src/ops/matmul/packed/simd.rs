//! The few vector instructions that a tile needs, in AVX2's width and in AVX-512's.

use std::arch::x86_64::*;

/// The instruction set to use. A value exists only if this processor has that set, and it always implies AVX2.
#[derive(Clone, Copy, Debug)]
pub struct Simd {
    avx512: bool,
}

impl Simd {
    /// The instruction sets that this processor has, the widest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        let has_avx512 = has_avx2 && is_x86_feature_detected!("avx512f");
        [Self { avx512: true }, Self { avx512: false }]
            .into_iter()
            .filter(move |set| if set.avx512 { has_avx512 } else { has_avx2 })
    }

    pub fn widest() -> Option<Self> {
        Self::available().next()
    }

    pub(super) fn is_avx512(self) -> bool {
        self.avx512
    }
}

/// # Safety
/// Each method needs a processor with such vectors, and a pointer needs `LANES` live floats.
pub trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// `self + a b`, rounded once.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

macro_rules! vector {
    ($type:ty, $splat:ident, $load:ident, $store:ident, $add:ident, $fmadd:ident) => {
        // SAFETY: the trait's conditions are those of the instructions.
        impl Vector for $type {
            const LANES: usize = size_of::<Self>() / size_of::<f32>();
            #[inline(always)]
            unsafe fn splat(value: f32) -> Self {
                unsafe { $splat(value) }
            }
            #[inline(always)]
            unsafe fn load(from: *const f32) -> Self {
                unsafe { $load(from) }
            }
            #[inline(always)]
            unsafe fn store(self, to: *mut f32) {
                unsafe { $store(to, self) }
            }
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                unsafe { $add(self, other) }
            }
            #[inline(always)]
            unsafe fn add_product(self, a: Self, b: Self) -> Self {
                unsafe { $fmadd(a, b, self) }
            }
        }
    };
}

vector!(__m256, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_add_ps, _mm256_fmadd_ps);
vector!(__m512, _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_add_ps, _mm512_fmadd_ps);
