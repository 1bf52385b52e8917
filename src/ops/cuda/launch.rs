//! Turns tensors into a kernel's arguments, and chooses its variant and its grid.

use tch::{Kind, Tensor};

use super::Gpu;

/// `common.cuh` is written for blocks of this many threads.
const BLOCK_THREADS: usize = 256;
const WARP_THREADS: usize = 32;
const VECTOR_BYTES: usize = 16;

/// A pointer on the GPU. It is 0 for an absent buffer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Address(pub(super) usize);

impl Address {
    pub const NULL: Self = Self(0);

    pub(super) fn is_vector_aligned(self) -> bool {
        let Self(address) = self;
        address.is_multiple_of(VECTOR_BYTES)
    }
}

/// A matrix that may be some of the columns of a wider one. `common.cuh` has the same struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Strided {
    data: Address,
    row_stride: usize,
}

impl Strided {
    pub const NULL: Self = Self { data: Address::NULL, row_stride: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub blocks: u32,
    pub threads_x: u32,
    pub threads_y: u32,
}

impl Grid {
    pub fn blocks(count: usize) -> Self {
        Self::rows(count, usize::MAX)
    }

    /// A grid with a thread for each item.
    pub fn items(count: usize) -> Self {
        Self::blocks(count.div_ceil(BLOCK_THREADS))
    }

    /// A grid with a warp for each row.
    pub fn warps(rows: usize) -> Self {
        Self::rows(rows, 0)
    }

    /// A grid that gives each row whole warps, with about one thread for every two packs, and at most one block.
    pub fn rows(rows: usize, packs_per_row: usize) -> Self {
        let threads_x = (packs_per_row / 2).clamp(WARP_THREADS, BLOCK_THREADS).next_power_of_two();
        let threads_y = BLOCK_THREADS / threads_x;
        let blocks = i32::try_from(rows.div_ceil(threads_y)).expect("no GPU holds the data for 2^31 blocks");
        Self { blocks: blocks as u32, threads_x: threads_x as u32, threads_y: threads_y as u32 }
    }
}

/// Checks a kernel's buffers, and picks the vector variant if the width and all of them allow it.
pub struct Launch<'a> {
    gpu: &'a dyn Gpu,
    kind: Kind,
    width: usize,
    /// The elements that a thread moves at once.
    lanes: usize,
    /// Contiguous copies of inputs, which must last until the kernel is queued.
    copies: Vec<Tensor>,
}

impl<'a> Launch<'a> {
    /// The kernel moves elements of `kind`, in contiguous runs of `width`.
    pub fn new(gpu: &'a dyn Gpu, kind: Kind, width: usize) -> Self {
        let mut launch = Self { gpu, kind, width, lanes: VECTOR_BYTES / kind.elt_size_in_bytes(), copies: Vec::new() };
        launch.use_scalar_unless(width.is_multiple_of(launch.lanes));
        launch
    }

    /// The address of a tensor that is only read, and so may have any layout and any floating-point type.
    pub fn input<'t>(&mut self, tensor: impl Into<Option<&'t Tensor>>, length: usize) -> Address {
        let Some(tensor) = tensor.into() else { return Address::NULL };
        if tensor.kind() == self.kind && tensor.is_contiguous() {
            return self.packed(tensor, self.kind, length);
        }
        let copy = tensor.to_kind(self.kind).contiguous();
        let address = self.packed(&copy, self.kind, length);
        self.copies.push(copy);
        address
    }

    pub fn output<'t>(&mut self, tensor: impl Into<Option<&'t Tensor>>, length: usize) -> Address {
        let Some(tensor) = tensor.into() else { return Address::NULL };
        self.packed(tensor, self.kind, length)
    }

    /// The address of a buffer that is fp32 in every variant.
    pub fn floats(&mut self, tensor: &Tensor, length: usize) -> Address {
        self.packed(tensor, Kind::Float, length)
    }

    /// The address of a buffer that every variant reads or writes an element at a time.
    pub fn scalars(&self, tensor: &Tensor, kind: Kind, length: usize) -> Address {
        assert!(
            tensor.is_contiguous() && tensor.numel() == length,
            "expected {length} contiguous elements: {:?}",
            tensor.size()
        );
        self.address(tensor, kind)
    }

    /// A matrix of this many `rows`, which may be some of the columns of a wider one.
    pub fn strided<'t>(&mut self, matrix: impl Into<Option<&'t Tensor>>, rows: usize) -> Strided {
        let Some(matrix) = matrix.into() else { return Strided::NULL };
        let data = self.address(matrix, self.kind);
        let size = matrix.size();
        let stride = matrix.stride();
        assert!(size[0] as usize == rows && size[1] as usize >= self.width, "a matrix is only {size:?}");
        assert!(stride[1] == 1 || size[1] <= 1 || rows == 0, "a row must be contiguous");
        let row_stride = stride[0] as usize;
        self.use_scalar_unless(data.is_vector_aligned() && row_stride.is_multiple_of(self.lanes));
        Strided { data, row_stride }
    }

    /// Notes that the kernel starts runs at every multiple of `offset` elements.
    pub fn use_scalar_unless_aligned(&mut self, offset: usize) {
        self.use_scalar_unless(offset.is_multiple_of(self.lanes));
    }

    /// How many packs cover the width, where a pack is what a thread moves in one access. Call this after giving all
    /// the buffers, since any of them may force the scalar variant.
    pub fn packs(&self) -> usize {
        self.width / self.lanes
    }

    /// # Safety
    /// `A` has the layout of the kernel's struct, and its buffers hold all that the grid touches.
    pub unsafe fn run<A>(&self, kernel: &str, grid: Grid, arguments: &A) {
        if grid.blocks == 0 {
            return;
        }
        let kind = match self.kind {
            Kind::Float => "fp32",
            Kind::BFloat16 => "bf16",
            Kind::Half => "fp16",
            other => panic!("{kernel} does not take {other:?}"),
        };
        let variant = format!("{kernel}_{kind}_{}", if self.lanes == 1 { "scalar" } else { "vector" });
        // SAFETY: the caller guarantees it.
        unsafe { self.gpu.launch(&variant, grid, std::ptr::from_ref(arguments).cast(), size_of::<A>()) }
    }

    fn packed(&mut self, tensor: &Tensor, kind: Kind, length: usize) -> Address {
        let address = self.scalars(tensor, kind, length);
        self.use_scalar_unless(address.is_vector_aligned());
        address
    }

    fn address(&self, tensor: &Tensor, kind: Kind) -> Address {
        assert_eq!((tensor.kind(), tensor.device()), (kind, self.gpu.device()));
        Address(tensor.data_ptr().expose_provenance())
    }

    fn use_scalar_unless(&mut self, condition: bool) {
        if !condition {
            self.lanes = 1;
        }
    }
}
