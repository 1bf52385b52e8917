//! Writes an export's tensors to safetensors files, a band of one tensor at a time.

use std::cmp::Reverse;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value, json};
use tch::{Kind, Tensor};

use crate::config::Dtype;
use crate::device::host;
use crate::error::{Error, FileContext, Result};
use crate::files::Staged;
use crate::hub::weights::bitsandbytes::SavedMatrix;
use crate::hub::weights::safetensors::{self, HeaderEntry};
use crate::hub::weights::{BAND_ELEMENTS, RawTensor};
use crate::mesh::Slice;
use crate::model::params::{FileTensor, Parameter};

/// Reads a slice of a parameter.
pub type Read<'a> = &'a dyn Fn(&Parameter, &Slice) -> Result<Tensor>;

/// One tensor of an export.
pub struct Exported<'a> {
    entry: HeaderEntry,
    contents: Contents<'a>,
}

enum Contents<'a> {
    Parameters {
        tensor: FileTensor<'a>,
        dtype: Dtype,
        read: Read<'a>,
    },
    /// A tensor of the base that goes along as the same bytes.
    Carried(&'a RawTensor),
    /// One that cannot, since it is in NF4 and the export's config has no quantisation.
    Unpacked(&'a SavedMatrix, Dtype),
}

impl<'a> Exported<'a> {
    pub fn of_parameters(name: String, tensor: FileTensor<'a>, dtype: Dtype, read: Read<'a>) -> Self {
        let entry = HeaderEntry::new(name, tensor.shape.clone(), dtype.kind());
        Self { entry, contents: Contents::Parameters { tensor, dtype, read } }
    }

    pub fn carried(name: &str, tensor: &'a RawTensor) -> Self {
        let entry = HeaderEntry { name: name.into(), shape: tensor.shape.clone(), dtype: tensor.dtype };
        Self { entry, contents: Contents::Carried(tensor) }
    }

    pub fn unpacked(name: &str, matrix: &'a SavedMatrix, dtype: Dtype) -> Self {
        let entry = HeaderEntry::new(name.into(), matrix.shape.clone(), dtype.kind());
        Self { entry, contents: Contents::Unpacked(matrix, dtype) }
    }

    fn write(&self, file: &mut File, path: &Path) -> Result<()> {
        let mut write = |bytes: &[u8]| file.write_all(bytes).while_trying("write", path);
        let (tensor, dtype, read) = match &self.contents {
            Contents::Carried(tensor) => return tensor.read_in_runs(write),
            Contents::Unpacked(matrix, dtype) => return write(host::bytes(&matrix.unpack()?.to_kind(dtype.kind()))),
            Contents::Parameters { tensor, dtype, read } => (tensor, dtype, read),
        };
        for band in Slice::whole(&tensor.shape).bands(BAND_ELEMENTS) {
            let values = tensor.read(&band, read)?.to_kind(dtype.kind());
            if values.isfinite().all().to_kind(Kind::Int64).int64_value(&[]) == 0 {
                return Err(Error::Failed(format!(
                    "tensor {} is not finite in {dtype}; a wider output.dtype may hold it",
                    self.entry.name
                )));
            }
            write(host::bytes(&values))?;
        }
        Ok(())
    }
}

/// Writes a model's tensors, in as many files as it takes to keep each within `max_file_bytes`.
pub fn write_model(folder: &Path, tensors: Vec<Exported>, max_file_bytes: usize) -> Result<()> {
    let mut files: Vec<Vec<Exported>> = Vec::new();
    let mut last_file_bytes = 0;
    let mut total_bytes = 0;
    for tensor in tensors {
        let bytes = tensor.entry.bytes();
        if files.is_empty() || last_file_bytes + bytes > max_file_bytes {
            files.push(Vec::new());
            last_file_bytes = 0;
        }
        files.last_mut().expect("there is a file").push(tensor);
        last_file_bytes += bytes;
        total_bytes += bytes;
    }
    let count = files.len();
    if count == 1 {
        return write_file(&folder.join("model.safetensors"), files.remove(0));
    }
    let mut weight_map = Map::new();
    for (index, tensors) in files.into_iter().enumerate() {
        let name = format!("model-{:05}-of-{count:05}.safetensors", index + 1);
        weight_map.extend(tensors.iter().map(|tensor| (tensor.entry.name.clone(), json!(name))));
        write_file(&folder.join(name), tensors)?;
    }
    let index = json!({"metadata": {"total_size": total_bytes}, "weight_map": weight_map});
    write_json(&folder.join("model.safetensors.index.json"), &index)
}

pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    Staged::write(path, format!("{value:#}\n").as_bytes())
}

pub fn write_file(path: &Path, mut tensors: Vec<Exported>) -> Result<()> {
    // With the widest types first, every tensor is aligned to its elements, as loaders that map the file need.
    tensors.sort_by_key(|tensor| Reverse(tensor.entry.dtype.bitsize()));
    let mut file = File::create(path).while_trying("write", path)?;
    let header = safetensors::header(tensors.iter().map(|tensor| tensor.entry.clone()));
    file.write_all(&header).while_trying("write", path)?;
    for tensor in tensors {
        tensor.write(&mut file, path)?;
    }
    file.sync_all().while_trying("write", path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::disk::file_names;
    use crate::device::TensorExt;
    use crate::model::params::{Init, Unit};
    use crate::model::testing::{family_names, lora_on, mixtures, toy};
    use crate::model::{ExpertFiles, InitialWeights, Model};

    #[test]
    fn every_family_reads_back_from_several_files_in_its_own_layout() {
        for family in family_names() {
            let model @ Model { parameters: table, spec, .. } = &Model::new(toy(family), None);
            let folder = tempfile::tempdir().unwrap();
            let random = InitialWeights::random(1);
            let read = |parameter: &Parameter, slice: &Slice| random.read(parameter, slice);
            let tensors = FileTensor::holding(table.base()).into_iter().map(|tensor| {
                Exported::of_parameters(spec.file_names.usual_name(tensor.name), tensor, Dtype::Bf16, &read)
            });
            write_model(folder.path(), tensors.collect(), 5000).unwrap();
            assert!(file_names(folder.path()).unwrap().len() > 3);

            let stored = InitialWeights::open(model, Some(folder.path()), None, 2).unwrap();
            for parameter in table.base() {
                let Slice { rows, columns } = Slice::whole(&parameter.shape);
                let corner = Slice { rows: rows.end / 2..rows.end, columns: columns.end / 3..columns.end };
                let written = random.read(parameter, &corner).unwrap().to_kind(Kind::BFloat16);
                assert!(stored.read(parameter, &corner).unwrap().fp32().equal(&written.fp32()), "{}", parameter.name);
            }
        }
    }

    #[test]
    fn experts_and_their_adapters_read_back_in_every_layout() {
        for spec in mixtures() {
            let model @ Model { parameters: table, .. } =
                &Model::new(spec.clone(), Some(lora_on(&spec, "experts", 0.0)));
            let names = &spec.file_names;
            // B starts at zero, which would hide a mix-up.
            let values_of = |parameter: &Parameter, slice: &Slice| {
                InitialWeights::random(1)
                    .read(&Parameter { init: Init::Normal { std: 1.0 }, ..parameter.clone() }, slice)
            };
            let is_possible = |layout: &ExpertFiles| !layout.have_older_names || !names.renamings.is_empty();
            for layout in ExpertFiles::ALL.into_iter().filter(is_possible) {
                let folder = tempfile::tempdir().unwrap();
                let base = Vec::from_iter(table.base().map(|parameter| names.as_stored(parameter, layout)));
                for (file, tensors) in [
                    ("model", FileTensor::holding(base.iter())),
                    ("adapter_model", FileTensor::holding(table.adapter())),
                ] {
                    let tensors = tensors
                        .into_iter()
                        .map(|tensor| Exported::of_parameters(tensor.name.into(), tensor, Dtype::Fp32, &values_of));
                    write_file(&folder.path().join(format!("{file}.safetensors")), tensors.collect()).unwrap();
                }
                let stored = InitialWeights::open(model, Some(folder.path()), Some(folder.path()), 2).unwrap();
                assert_eq!(stored.expert_files, layout);
                for parameter in table.all().filter(|parameter| parameter.unit == Unit::Layer(3)) {
                    let Slice { rows, columns } = Slice::whole(&parameter.shape);
                    let corner = Slice { rows: rows.end / 2..rows.end, columns: columns.end / 3..columns.end };
                    assert!(
                        stored.read(parameter, &corner).unwrap().equal(&values_of(parameter, &corner).unwrap()),
                        "{}",
                        parameter.name
                    );
                }
            }
        }
    }
}
