//! A GPU for tests. It runs the kernels' own source on the host, on CPU tensors.
//!
//! libtorch's attention kernels cannot run here. In their place stands what their source says that they need and
//! compute, rounded where they round.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_void};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use tch::{Device, Kind, Tensor};

use super::{Gpu, Grid, SOURCE};
use crate::device::TensorExt;
use crate::device::attention::{Call, Kernel};
use crate::device::gpu::{AMPERE, Capability};
use crate::ops::cases::Inputs;

struct Library {
    launch: unsafe extern "C" fn(*const c_char, u32, u32, u32, *const c_void, usize) -> *const c_char,
    kernel: extern "C" fn(usize) -> *const c_char,
}

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("kernels.cpp"), folder.path().join("kernels.so"));
    std::fs::write(&source, [include_str!("host.h"), SOURCE].concat()).unwrap();
    // An unaligned access faults on a GPU. Here it ends the test with an illegal instruction.
    let flags = "-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE \
                 -fsanitize=alignment -fsanitize-undefined-trap-on-error -o";
    let built = Command::new("c++").args(flags.split(' ')).args([&library, &source]).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let path = CString::new(library.to_str().unwrap()).unwrap();
    // SAFETY: the library is ours, and `Library` has the types that `host.h` gives its two functions.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        let [launch, kernel] = [c"host_launch", c"host_kernel"].map(|name| libc::dlsym(handle, name.as_ptr()));
        Library { launch: function_at(launch), kernel: function_at(kernel) }
    }
});

/// # Safety
/// `F` is the type of the function at `address`.
unsafe fn function_at<F>(address: *mut c_void) -> F {
    assert!(!address.is_null());
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}

fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the library's strings last as long as it does.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str().unwrap().into())
}

/// Every variant of every kernel in the source.
pub fn kernel_names() -> BTreeSet<String> {
    (0..).map_while(|index| text((LIBRARY.kernel)(index))).collect()
}

pub struct StandIn {
    pub capability: Capability,
    /// A kernel that is broken: it does nothing.
    pub skipped: Option<&'static str>,
    /// The names of the kernels that have run, with "flash" and "efficient" for attention.
    pub reached: Mutex<BTreeSet<String>>,
}

impl Gpu for StandIn {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn capability(&self) -> Capability {
        self.capability
    }

    unsafe fn launch(&self, kernel: &str, grid: Grid, arguments: *const c_void, size: usize) {
        if self.skipped == Some(kernel) {
            return;
        }
        self.reached.lock().unwrap().insert(kernel.into());
        let (name, [across, down]) = (CString::new(kernel).unwrap(), grid.threads);
        // SAFETY: the caller's promise.
        let fault = unsafe { (LIBRARY.launch)(name.as_ptr(), grid.blocks, across, down, arguments, size) };
        assert_eq!(text(fault), None, "{kernel} on {grid:?}");
    }

    fn attend(&self, call: &Call) -> (Tensor, Vec<Tensor>) {
        let ([_, _, value], probabilities, kept) = self.scores(call);
        let output = rounded(call, &(probabilities * kept)).matmul(&value);
        (output.transpose(0, 1).to_kind(call.heads[0].kind()).contiguous(), Vec::new())
    }

    fn attend_backward(&self, call: &Call, output: &Tensor, _extras: &[Tensor], grad: &Tensor) -> [Tensor; 3] {
        assert!(output.is_contiguous() && [output, grad].iter().all(|given| given.size() == call.heads[0].size()));
        let ([query, key, value], probabilities, kept) = self.scores(call);
        let [output, grad] = [output, grad].map(|heads| heads.fp32().transpose(0, 1));
        let along_output = (&grad * output).sum_dim_intlist(2, true, Kind::Float);
        let of_scores = rounded(call, &((grad.matmul(&value.mt()) * &kept - along_output) * &probabilities));
        let of_value = rounded(call, &(probabilities * kept)).mt().matmul(&grad);
        let grads = [of_scores.matmul(&key) * call.scale, of_scores.mt().matmul(&query) * call.scale, of_value];
        std::array::from_fn(|index| {
            let grouped = rounded(call, &grads[index]).unflatten(0, [call.heads[index].size()[1], -1]);
            grouped.sum_dim_intlist(1, false, Kind::Float).transpose(0, 1).to_kind(call.heads[0].kind())
        })
    }
}

fn rounded(call: &Call, values: &Tensor) -> Tensor {
    values.to_kind(call.heads[0].kind()).fp32()
}

impl StandIn {
    /// The heads as `[query heads, tokens, head_dim]`, the probabilities, and dropout's factors.
    fn scores(&self, call: &Call) -> ([Tensor; 3], Tensor, Tensor) {
        let (kind, [_, count, size]) = (call.heads[0].kind(), call.heads[0].size()[..].try_into().unwrap());
        for heads in &call.heads {
            assert!(size % 8 == 0 && heads.data_ptr().addr().is_multiple_of(16));
            assert!(matches!(heads.stride()[..], [token, head, 1] if token % 8 == 0 && head % 8 == 0));
        }
        let (name, earlier_keys, dropout, seed) = match call.kernel {
            Kernel::Flash { earlier_keys, dropout, seed } => {
                assert!(self.capability >= AMPERE && kind != Kind::Float && size <= 256);
                ("flash", earlier_keys, dropout, seed)
            }
            Kernel::Efficient => {
                assert_eq!(call.heads[1].size()[1], count);
                ("efficient", -1, 0.0, 0)
            }
        };
        self.reached.lock().unwrap().insert(name.into());

        let heads = call
            .heads
            .each_ref()
            .map(|heads| heads.fp32().transpose(0, 1).repeat_interleave_self_int(count / heads.size()[1], 0, None));
        let mut scores = heads[0].matmul(&heads[1].mt()) * call.scale;
        let seen = scores.zeros_like();
        let [queries, keys] = [&call.rows.queries, &call.rows.keys].map(|ends| Vec::<i64>::try_from(ends).unwrap());
        for (queries, keys) in queries.windows(2).zip(keys.windows(2)) {
            let (height, width) = (queries[1] - queries[0], keys[1] - keys[0]);
            assert!(height as usize <= call.rows.most_queries && width as usize <= call.rows.most_keys);
            let mut row = seen.narrow(1, queries[0], height).narrow(2, keys[0], width).fill_(1);
            let first_diagonal = if earlier_keys < 0 { -height } else { width - height - earlier_keys };
            drop(row.tril_(width - height).triu_(first_diagonal));
        }
        scores += seen.log();
        let draws = Inputs { kind, device: Device::Cpu }.fp32(&seed.to_string(), &scores.size()).special_ndtr();
        (heads, scores.softmax(2, Kind::Float), draws.ge(dropout).fp32() / (1.0 - dropout))
    }
}
