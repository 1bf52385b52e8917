//! Opens the arrays of a file that another program may have written, so they may be compressed, virtual or linked.

use std::path::Path;

use hdf5::dataset::Layout;
use hdf5::types::TypeDescriptor;
use xxhash_rust::xxh3::Xxh3;

use super::{MASK, OFFSETS, TOKENS, blocks, open_file, slice};
use crate::error::{Error, FileContext, Result};

/// Opens one of the three arrays, and checks its shape, its type, and that its values can be decompressed.
pub fn array(file: &hdf5::File, path: &Path, name: &str) -> Result<hdf5::Dataset> {
    let refuse = |problem| Err(Error::input(path.display(), problem));
    if !file.link_exists(name) {
        return refuse(format!("has no /{name}; it holds {:?}", file.member_names().unwrap_or_default()));
    }
    let array = match file.dataset(name) {
        Ok(array) => array,
        Err(error) => {
            let (major, minor, patch) = hdf5::library_version();
            return refuse(format!(
                "/{name} cannot be opened as an array ({error}). This is HDF5 {major}.{minor}.{patch}: if a later one \
                 wrote the file, write it again without h5py's `libver`"
            ));
        }
    };
    if array.ndim() != 1 {
        return refuse(format!("/{name} must have one dimension, but its shape is {:?}", array.shape()));
    }
    // The library's own error would speak of a missing plugin folder.
    if let Some(filter) = array.filters().iter().find(|filter| !filter.is_available())
        && slice::<i64>(&array, 0..array.size().min(1)).is_err()
    {
        let id = filter.id();
        return refuse(format!("/{name} needs HDF5's filter {id}: use gzip or LZF, or set HDF5_PLUGIN_PATH"));
    }
    match array.dtype().and_then(|dtype| dtype.to_descriptor()) {
        Ok(TypeDescriptor::Integer(_) | TypeDescriptor::Unsigned(_)) => Ok(array),
        Ok(TypeDescriptor::Boolean) if name == MASK => Ok(array),
        Ok(other) => refuse(format!("/{name} must hold integers, not {other}")),
        Err(_) => refuse(format!("/{name} must hold integers")),
    }
}

/// The value that a virtual array silently gives where HDF5 does not find one of its source files. None if the array is
/// not virtual.
pub fn virtual_fill_value(array: &hdf5::Dataset) -> Option<i64> {
    if array.layout() != Layout::Virtual {
        return None;
    }
    let fill_value = array.dcpl().ok().and_then(|properties| properties.fill_value_as());
    Some(fill_value.unwrap_or(0))
}

/// Hashes the values that the file at `path` takes from other files, which may change while it stays the same.
pub fn hash_linked_arrays(path: &Path, hash: &mut Xxh3) -> Result<()> {
    let file = open_file(path)?;
    for name in [TOKENS, MASK, OFFSETS].into_iter().filter(|name| file.link_exists(name)) {
        let array = array(&file, path, name)?;
        let is_linked = array.filename() != file.filename()
            || array.layout() == Layout::Virtual
            || !array.dcpl().in_file(path)?.external().is_empty();
        if is_linked {
            for block in blocks(array.size()) {
                hash.update(bytemuck::cast_slice(&slice::<i64>(&array, block).in_file(path)?));
            }
        }
    }
    Ok(())
}
