//! Where a parameter lies in a model's weight files. Loading and exporting both go through this.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::device::{TensorExt, empty};
use crate::error::Result;
use crate::mesh::Slice;

/// A parameter's view of one tensor in the files.
///
/// That tensor's outputs come in groups of `group_size`, and the parameter has `range_in_group` of each group. Take
/// queries, keys and values with 2 heads of 4 outputs each. The keys' view would be:
///
/// | The files store | `group_size` | `range_in_group` |
/// |---|---|---|
/// | A tensor for each | 8 | `0..8` |
/// | One fused tensor: `q q k k v v` | 24 | `8..16` |
/// | One tensor, interleaved by head: `q k v q k v` | 12 | `4..8` |
#[derive(Clone, Debug, PartialEq)]
pub struct FileView {
    /// The tensor's name in transformers' module tree. The files may spell its start otherwise.
    pub tensor: String,
    /// A second name that the files may use as well or instead, as they do for a tied embedding.
    pub alias: Option<String>,
    pub layout: FileLayout,
    pub group_size: usize,
    pub range_in_group: Range<usize>,
}

/// The dimensions of a tensor in the files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileLayout {
    /// `[outputs, inputs]`, or `[outputs]`.
    Plain,
    /// `[inputs, outputs]`.
    Transposed,
    /// `[outputs, 1, taps]`, as a convolution of each column on its own has.
    Depthwise,
}

/// The same elements as a slice of the tensor that is being read, and as a slice of the one that is being filled.
struct Correspondence {
    source: Slice,
    target: Slice,
}

impl FileView {
    pub fn whole(name: &str, shape: &[usize]) -> Self {
        Self {
            tensor: name.into(),
            alias: None,
            layout: FileLayout::Plain,
            group_size: shape[0],
            range_in_group: 0..shape[0],
        }
    }

    pub fn is_transposed(&self) -> bool {
        self.layout == FileLayout::Transposed
    }

    /// Whether the tensor in the files is simply the parameter.
    pub(super) fn is_whole(&self) -> bool {
        !self.is_transposed() && self.range_in_group.len() == self.group_size
    }

    /// The shape of the tensor in the files, for a parameter of this `shape`.
    pub fn file_shape(&self, shape: &[usize]) -> Vec<usize> {
        let mut file_shape = shape.to_vec();
        file_shape[0] = shape[0] / self.range_in_group.len() * self.group_size;
        match self.layout {
            FileLayout::Plain => {}
            FileLayout::Transposed => file_shape.reverse(),
            FileLayout::Depthwise => file_shape.insert(1, 1),
        }
        file_shape
    }

    /// Reads the slice `wanted` of a parameter from slices of the tensor in the files.
    pub(super) fn read_parameter(
        &self,
        shape: &[usize],
        wanted: &Slice,
        read_file: &dyn Fn(&Slice) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if self.is_whole() {
            return read_file(wanted);
        }
        let values = empty([wanted.rows.len(), wanted.columns.len()], (Kind::Float, Device::Cpu));
        for group in self.groups(shape) {
            self.copy(&group, &values, wanted, read_file)?;
        }
        Ok(values)
    }

    /// Fills in this parameter's part of `values`, which holds the slice `wanted` of the tensor in the files.
    pub(super) fn fill_file_slice(
        &self,
        shape: &[usize],
        values: &Tensor,
        wanted: &Slice,
        read_parameter: &dyn Fn(&Slice) -> Result<Tensor>,
    ) -> Result<()> {
        for group in self.groups(shape) {
            self.copy(&Correspondence { source: group.target, target: group.source }, values, wanted, read_parameter)?;
        }
        Ok(())
    }

    /// For each group, its slice of the tensor in the files as the source and its slice of the parameter as the target.
    fn groups(&self, shape: &[usize]) -> impl Iterator<Item = Correspondence> {
        let with_outputs = move |outputs: Range<usize>| match shape {
            [_, inputs] => Slice { rows: outputs, columns: 0..*inputs },
            _ => Slice { rows: 0..1, columns: outputs },
        };
        let length = self.range_in_group.len();
        (0..shape[0] / length).map(move |group| {
            let start = group * self.group_size + self.range_in_group.start;
            Correspondence {
                source: self.transposed_if_needed(with_outputs(start..start + length)),
                target: with_outputs(group * length..(group + 1) * length),
            }
        })
    }

    fn transposed_if_needed(&self, slice: Slice) -> Slice {
        if self.is_transposed() { Slice { rows: slice.columns, columns: slice.rows } } else { slice }
    }

    /// Copies into `values`, which holds the slice `wanted` of the target, whatever part of `group` lies in it.
    fn copy(
        &self,
        group: &Correspondence,
        values: &Tensor,
        wanted: &Slice,
        read_source: &dyn Fn(&Slice) -> Result<Tensor>,
    ) -> Result<()> {
        let part = group.target.overlap(wanted);
        if part.is_empty() {
            return Ok(());
        }
        let within_group = self.transposed_if_needed(part.relative_to(&group.target));
        let read = read_source(&within_group.offset_by(&group.source))?;
        let place = part.relative_to(wanted);
        values.rows(place.rows).columns(place.columns).assign(&if self.is_transposed() { read.tr() } else { read });
        Ok(())
    }
}
